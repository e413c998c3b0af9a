"""What stored pods, Jobs and users' scripts name must still run.

The names are spelt out as 0.1.0 gave them: a constant would follow a rename, and those do not.
"""

import importlib.util
import json
import os
import pkgutil
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.unit.formats.record import FIXTURES

INSTALL = "kvscope_runtime.fetch.install"
FETCH = "kvscope_runtime.fetch"
LAUNCH = "kvscope_runtime.vllm_bridge.launch"
JOB = "kvscope.sources.job"

# From the docs and the Makefile. To run them would rewrite files or take minutes.
TOOLS = [
    "kvscope.api.generate",
    "manifests.generate",
    "tests.benchmarks.agreement",
    "tests.benchmarks.fetch",
    "tests.benchmarks.flood",
    "tests.benchmarks.gate_memory",
    "tests.benchmarks.gate_tenants",
    "tests.benchmarks.gate_throughput",
    "tests.benchmarks.public_prefix",
    "tests.benchmarks.replicas",
    "tests.benchmarks.reuse",
    "tests.benchmarks.revocation",
    "tests.benchmarks.scale",
    "tests.benchmarks.scheduler_cpu",
    "tests.benchmarks.verify",
    "tests.support.inside",
    "tests.unit.formats.record",
]
# From `manifests/`. The docs offer no import of kvscope.
IMPORTS = [
    "kvscope.api.names",
    "kvscope.api.crds:Schema",
    "kvscope.api.crds:crds",
    "kvscope.api.crds:schema_of",
    "kvscope.api.kinds:KINDS",
    "kvscope.sandbox.installs:conda_programs",
]


def run(*command, **variables):
    """Without kvscope's variables, so that a program stops at the first one that it needs."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("KVSCOPE_")}
    return subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=120)


def test_these_are_the_modules_that_stored_pods_name():
    objects = json.loads((FIXTURES / "0.1.0.json").read_text(encoding="utf-8"))["objects"]
    (pod,) = (found["spec"]["template"]["spec"] for found in objects if found["kind"] == "Deployment")

    # A user's sidecar has no command.
    named = {tuple(c["command"][1:3]) for c in pod["initContainers"] + pod["containers"] if "command" in c}

    assert named == {("-m", INSTALL), ("-m", FETCH), ("-m", LAUNCH)}


def test_the_init_container_makes_a_copy_from_which_the_engine_launches(tmp_path):
    installed = run(sys.executable, "-m", INSTALL, tmp_path)
    assert installed.returncode == 0, installed.stderr

    launched = run(sys.executable, "-v", "-m", LAUNCH, PYTHONPATH=str(tmp_path))

    assert launched.returncode == 1
    assert "kvscope refuses to start: KVSCOPE_POD_NAME is not set" in launched.stderr
    assert str(tmp_path / "kvscope_runtime" / "vllm_bridge" / "launch") in launched.stderr


@pytest.mark.parametrize(
    ("arguments", "variable"),
    [
        ([FETCH], "KVSCOPE_BUNDLE_DIR"),
        ([FETCH, "--once"], "KVSCOPE_BUNDLE_DIR"),
        ([JOB], "KVSCOPE_JOB_INPUT"),
    ],
    ids=["fetcher", "store Job", "source Job"],
)
def test_a_containers_command_runs_as_far_as_asking_for_its_input(arguments, variable):
    done = run(sys.executable, "-m", *arguments)

    assert done.returncode == 1
    assert done.stderr.startswith(f"set {variable} to ")


@pytest.mark.parametrize(
    ("script", "argument", "expected"),
    [
        ("kvscope", "--help", "operator"),
        ("kubectl-kvscope", "--help", "operator"),
        ("kubectl_complete-kvscope", "hist", "history\n"),
    ],
)
def test_a_console_script_runs(script, argument, expected):
    done = run(Path(sys.executable).with_name(script), argument)

    assert done.returncode == 0, done.stderr
    assert expected in done.stdout


@pytest.mark.parametrize("module", TOOLS)
def test_a_tool_loads_and_is_a_program(module, monkeypatch):
    for name in ("rig", "stock_offloading", "tiering"):  # They import vLLM.
        monkeypatch.setitem(sys.modules, f"tests.support.{name}", mock.Mock())

    source = Path(importlib.util.find_spec(module).origin)
    runpy.run_path(str(source))

    assert 'if __name__ == "__main__":' in source.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", IMPORTS)
def test_an_import_resolves(name):
    assert pkgutil.resolve_name(name)
