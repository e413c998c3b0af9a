"""What stands in for an image: this Python for kvscope's own, a local HAProxy, or the engine's environment.

`load_image` lets another Python, such as that of an earlier release, be a further kvscope image.
"""

import json
import os
import shutil
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from kvscope.sandbox.engine import engine_python, engine_variables
from kvscope.sandbox.errors import SandboxError
from kvscope.sandbox.installs import debian_package
from kvscope.sandbox.node.references import CannotStart

RUNTIME_IMAGE = "sandbox.invalid/kvscope:local"
# A digest, so that no registry is asked.
ENGINE_IMAGE = "sandbox.invalid/vllm-cpu@sha256:" + "0" * 64

_LOADED = "images.json"

# What a process needs to reach the outside from this machine. Credentials are not passed on.
_INHERITED = (
    "*_PROXY",
    "SSL_CERT_*",
    "*_CA_BUNDLE",
    "HF_HUB_*_TIMEOUT",
    "HF_HUB_DISABLE_XET",
    "LD_LIBRARY_PATH",
)


def kvscope_images(state: Path) -> dict[str, str]:
    """The Python of each kvscope image that the sandbox with this state folder has."""
    loaded = state / _LOADED
    return {RUNTIME_IMAGE: sys.executable, **(json.loads(loaded.read_text()) if loaded.exists() else {})}


def load_image(state: Path, image: str, *, python: Path) -> None:
    # By a rename, since the node may be reading it.
    draft = state / f"{_LOADED}.new"
    draft.write_text(json.dumps(kvscope_images(state) | {image: str(python)}))
    draft.replace(state / _LOADED)


def python_variables(python: Path) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if any(fnmatchcase(k.upper(), p) for p in _INHERITED)}
    return {
        **inherited,
        "PATH": f"{python.parent}:{os.defpath}",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def haproxy_variables() -> dict[str, str]:
    """For the machine's own HAProxy, or else Debian's."""
    if shutil.which("haproxy"):
        return {"PATH": os.environ["PATH"]}
    try:
        return debian_package("haproxy")
    except SandboxError as error:
        raise CannotStart(f"{error}; put HAProxy 2.6 or later, with Lua, on the sandbox's PATH") from error


def image_variables(state: Path, image: str, command: list[str]) -> dict[str, str]:
    if python := kvscope_images(state).get(image):
        return python_variables(Path(python))
    if "haproxy" in image:
        return haproxy_variables()
    variables = python_variables(engine_python()) | engine_variables()
    if not any(word.startswith("--kv-cache-memory-bytes") for word in command):
        variables["VLLM_CPU_KVCACHE_SPACE"] = "1"  # GiB. By itself vLLM would take most of the machine.
    return variables
