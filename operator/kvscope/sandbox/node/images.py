"""What stands in for an image: this Python for kvscope's own, the engine's environment for any other."""

import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from kvscope.sandbox.engine import engine_python, engine_variables

RUNTIME_IMAGE = "sandbox.invalid/kvscope:local"
# A digest, so that no registry is asked.
ENGINE_IMAGE = "sandbox.invalid/vllm-cpu@sha256:" + "0" * 64

# What a process needs to reach the outside from this machine. Credentials are not passed on.
_INHERITED = (
    "*_PROXY",
    "SSL_CERT_*",
    "*_CA_BUNDLE",
    "HF_HUB_*_TIMEOUT",
    "HF_HUB_DISABLE_XET",
    "LD_LIBRARY_PATH",
)


def _variables(python: Path) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if any(fnmatchcase(k.upper(), p) for p in _INHERITED)}
    return {
        **inherited,
        "PATH": f"{python.parent}:{os.defpath}",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def runtime_variables() -> dict[str, str]:
    return _variables(Path(sys.executable))


def image_variables(image: str, command: list[str]) -> dict[str, str]:
    if image == RUNTIME_IMAGE:
        return runtime_variables()
    variables = _variables(engine_python()) | engine_variables()
    if not any(word.startswith("--kv-cache-memory-bytes") for word in command):
        variables["VLLM_CPU_KVCACHE_SPACE"] = "1"  # GiB. By itself vLLM would take most of the machine.
    return variables
