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


def debian_package(package: str) -> dict[str, str]:
    """The variables under which its programs run, unpacked with the libraries that the machine lacks."""

    def build(folder: Path) -> None:
        apt = folder / "apt"
        for name in ("lists/partial", "archives/partial"):
            (apt / name).mkdir(parents=True)
        # A container image's hooks would clean the machine's own apt folders, and those need root.
        (apt / "conf").write_text(
            "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
        )
        get = ["apt-get", "-qq", f"-c={apt}/conf", "-oDebug::NoLocking=1", f"-oDir::State::lists={apt}/lists"]
        get += [f"-oDir::Cache={apt}", f"-oDir::Cache::archives={apt}/archives"]
        download = ["install", "--download-only", "--reinstall", "--no-install-recommends", package]
        try:
            subprocess.run([*get, "update"], check=True)
            subprocess.run([*get, *download], check=True)
            for archive in apt.glob("archives/*.deb"):
                subprocess.run(["dpkg", "-x", archive, folder], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SandboxError(f"could not unpack {package} with apt-get and dpkg") from error
        shutil.rmtree(apt)

    root = cached("debian", inputs=[package], build=build)
    return {
        "PATH": f"{root}/usr/sbin:{root}/usr/bin:{os.defpath}",
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, root.glob("usr/lib/*-linux-gnu"))),
    }


def uv(*arguments: str | Path) -> None:
    # Run from the cache, so that no project around the caller lends its settings.
    done = subprocess.run([find_uv_bin(), *arguments], capture_output=True, text=True, cwd=cache_dir())
    if done.returncode:
        raise SandboxError(f"uv {arguments[0]} failed:\n{done.stderr[-2000:]}")
