"""Installs what the sandbox and the tests run, without root, into the user's cache.

Each install has a folder named for what it holds, so changing a pin makes a new one. A lock lets several
processes ask at once, and a marker written last tells a finished install from an interrupted one.
"""

import asyncio
import fcntl
import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from uv import find_uv_bin

from kvscope.sandbox.errors import SandboxError


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvscope"


def cached(name: str, *, inputs: Sequence[str], build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for these inputs. It is built in place, since prefixes cannot move."""
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:12]
    folder = cache_dir() / f"{name}-{key}"
    marker = folder / ".complete"
    if marker.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            shutil.rmtree(folder, ignore_errors=True)
            build(folder)
            marker.touch()
    return folder


def conda_programs(*specs: str) -> Path:
    """The `bin` folder of these conda-forge packages, such as `conda_programs("etcd", "lua=5.4")`."""

    def build(prefix: Path) -> None:
        try:
            # A thread of its own, so that callers may already be inside an event loop.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(asyncio.run, _conda_install(specs, prefix)).result()
        except Exception as error:  # rattler's errors share no base class.
            raise SandboxError(f"could not install {', '.join(specs)} from conda-forge: {error}") from error

    return cached("conda", inputs=sorted(specs), build=build) / "bin"


async def _conda_install(specs: Sequence[str], prefix: Path) -> None:
    import rattler

    downloads = cache_dir() / "conda-downloads"
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def uv(*arguments: str | Path) -> None:
    # Run from the cache, so that no project around the caller lends its settings.
    done = subprocess.run([find_uv_bin(), *arguments], capture_output=True, text=True, cwd=cache_dir())
    if done.returncode:
        raise SandboxError(f"uv {arguments[0]} failed:\n{done.stderr[-2000:]}")
