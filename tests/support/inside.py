"""Runs Python where vLLM is importable, in any release.

    python -m tests.support.inside 0.36 -m pytest tests/engine/inside/test_x.py -x
    python -m tests.support.inside 0.32 -m tests.benchmarks.NAME

0.32 is the sandbox's CPU build. Any other, such as 0.36 or 0.36.1, is the makers' wheel laid over it: it
imports, but runs no model. With KVSCOPE_TEST_PYTHON set, the only release is `installed`: that Python's own.
"""

import os
import sys
from importlib.metadata import version
from pathlib import Path

from kvscope.sandbox.engine import OFFLINE, engine_python, engine_variables
from kvscope.sandbox.installs import cached, uv
from kvscope_runtime.contract.engine_releases import REVIEWED

ROOT = Path(__file__).parents[2]
INSIDE = ROOT / "tests" / "engine" / "inside"
INSTALLED = os.environ.get("KVSCOPE_TEST_PYTHON")
LIVE = "installed" if INSTALLED else "0.32"
"""The release that runs models."""
VERSIONS = (LIVE,) if INSTALLED else (LIVE, "{}.{}".format(*REVIEWED))
# What later releases import and the CPU build's environment lacks.
_NEEDED_LATER = ("orjson==3.13.0", "meteorjson==3.13.0", *os.environ.get("KVSCOPE_TEST_WITH", "").split())


def vllm_python():
    return Path(INSTALLED) if INSTALLED else engine_python()


def _overlay(*arguments):
    python = vllm_python()

    def build(folder):
        uv("pip", "install", "--python", python, "--target", folder, *arguments)

    return cached("overlay", inputs=[str(python), *arguments], build=build)


def engine_environment(vllm=LIVE, *, fork=True):
    """The whole environment for `vllm_python()`, in which this checkout and pytest are importable too."""
    tools = _overlay(*(f"{name}=={version(name)}" for name in ("pytest", "pytest-asyncio", "hypothesis")))
    path = [ROOT / "runtime", ROOT / "operator", ROOT, tools]
    variables = {"KVSCOPE_TEST_VLLM": vllm, "PYTEST_ADDOPTS": f"--confcutdir='{INSIDE}' -p no:cacheprovider"}
    if vllm != LIVE:
        path.append(_overlay("--no-deps", f"vllm=={vllm}", *_NEEDED_LATER))
        variables["VLLM_TARGET_DEVICE"] = "cpu"
    variables["PYTHONPATH"] = os.pathsep.join(map(str, path))
    return os.environ | (OFFLINE if INSTALLED else engine_variables(fork=fork)) | variables


if __name__ == "__main__":
    os.execve(vllm_python(), [vllm_python(), *sys.argv[2:]], engine_environment(sys.argv[1]))
