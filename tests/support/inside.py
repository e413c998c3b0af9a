"""Runs Python where vLLM is importable, in either supported version.

    python -m tests.support.inside 0.35 -m pytest tests/engine/inside/test_x.py -x
    python -m tests.support.inside 0.32 -m tests.benchmarks.NAME

0.32 is the sandbox's CPU build. 0.35 is the makers' wheel laid over it: it imports, but runs no model.
"""

import os
import sys
from importlib.metadata import version
from pathlib import Path

from kvscope.sandbox.engine import engine_python, engine_variables
from kvscope.sandbox.installs import cached, uv

ROOT = Path(__file__).parents[2]
INSIDE = ROOT / "tests" / "engine" / "inside"
VERSIONS = ("0.32", "0.35")


def _overlay(*arguments):
    python = engine_python()

    def build(folder):
        uv("pip", "install", "--python", python, "--target", folder, *arguments)

    return cached("overlay", inputs=[str(python), *arguments], build=build)


def engine_environment(vllm="0.32", *, fork=True):
    """The whole environment for `engine_python()`, in which this checkout and pytest are importable too."""
    if vllm not in VERSIONS:
        raise ValueError(f"choose a vLLM version from {VERSIONS}, not {vllm!r}")
    tools = _overlay(*(f"{name}=={version(name)}" for name in ("pytest", "pytest-asyncio", "hypothesis")))
    path = [ROOT / "runtime", ROOT / "operator", ROOT, tools]
    variables = {"KVSCOPE_TEST_VLLM": vllm, "PYTEST_ADDOPTS": f"--confcutdir='{INSIDE}' -p no:cacheprovider"}
    if vllm == "0.35":
        path.append(_overlay("--no-deps", "vllm==0.35.0", "orjson==3.13.0"))
        variables["VLLM_TARGET_DEVICE"] = "cpu"
    variables["PYTHONPATH"] = os.pathsep.join(map(str, path))
    return os.environ | engine_variables(fork=fork) | variables


if __name__ == "__main__":
    os.execve(engine_python(), [engine_python(), *sys.argv[2:]], engine_environment(sys.argv[1]))
