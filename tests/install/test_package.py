"""The wheel, the pins, and what the image keeps of the dependencies."""

import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from kvscope.cli.group import NOT_IN_IMAGE
from kvscope_runtime.contract.pod import FETCHER_MODULE, INSTALL_MODULE
from manifests.generate import ROOT

PROJECT = ROOT.parent
PYPROJECT = tomllib.loads((PROJECT / "pyproject.toml").read_text())
DEPENDENCIES = [Requirement(line) for line in PYPROJECT["project"]["dependencies"]]
GROUPS = {name: list(map(Requirement, lines)) for name, lines in PYPROJECT["dependency-groups"].items()}
PINS = ROOT / "constraints.txt"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
AS_IN_THE_IMAGE = f"import sys; sys.modules.update(dict.fromkeys({list(NOT_IN_IMAGE)}))"


def test_the_wheel_holds_every_file_of_both_packages(tmp_path):
    build = [find_uv_bin(), "build", "--quiet", "--wheel", "--build-constraints", PINS]
    subprocess.run([*build, "--out-dir", tmp_path, PROJECT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        held = set(wheel.namelist())
    wanted = {
        str(path.relative_to(PROJECT / folder))
        for folder in ("operator", "runtime")
        for path in (PROJECT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert "kvscope/sandbox/engine-constraints.txt" in wanted
    assert wanted <= held
    assert any(name.endswith("/LICENSE") for name in held)


def brought_by(requirements):
    """The names of these installed packages, and of all that they require."""
    seen, waiting = set(), [each for each in requirements if not each.marker or each.marker.evaluate()]
    while waiting:
        wanted = waiting.pop()
        for extra in ("", *wanted.extras):
            if (key := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(key)
                needs = map(Requirement, metadata.requires(wanted.name) or ())
                waiting += [
                    need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in seen}


def pins(python=f"{sys.version_info.major}.{sys.version_info.minor}"):
    lines = [Requirement(line) for line in PINS.read_text().splitlines() if not line.startswith("#")]
    where = {"python_version": python, "python_full_version": f"{python}.0"}
    return {
        pin.name: str(pin.specifier).removeprefix("==")
        for pin in lines
        if not pin.marker or pin.marker.evaluate(where)
    }


def test_a_plain_install_brings_the_demo_and_plots_but_no_engine_or_second_httpx():
    brought = brought_by(DEPENDENCIES)
    assert {"kopf", "botocore", *NOT_IN_IMAGE.values()} <= brought
    assert not [name for name in brought if name.startswith(("torch", "vllm", "nvidia")) or name == "httpx"]


def test_every_dependency_is_a_range_with_a_floor():
    for wanted in DEPENDENCIES:
        assert {clause.operator for clause in wanted.specifier} - {"<", "!="} == {">="}, wanted


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
def test_the_pins_satisfy_the_ranges(python):
    pinned = pins(python)
    for wanted in (*DEPENDENCIES, *GROUPS["dev"], *GROUPS["build"]):
        if not wanted.marker or wanted.marker.evaluate({"python_version": python}):
            assert wanted.specifier.contains(pinned[wanted.name]), f"{wanted}: run `make pins`"


def test_all_that_is_installed_is_pinned_and_at_its_pin():
    installed = {name: metadata.version(name) for name in brought_by([*DEPENDENCIES, *GROUPS["dev"]])}
    pinned = pins()
    assert installed == {name: pinned.get(name) for name in installed}, "run `make install` or `make pins`"


def test_the_pins_name_no_host():
    assert not re.search(r"://|^-", PINS.read_text(), re.MULTILINE)


def test_the_image_holds_nothing_that_only_the_sandbox_and_the_simulator_need():
    left_out = re.search(r'LEFT_OUT="(.*)"', DOCKERFILE)[1]
    assert set(left_out.split("|")) == set(NOT_IN_IMAGE.values()) >= {"matplotlib", "py-rattler", "uv"}
    dropped = re.search(r'grep -Ev "(.*?)"', DOCKERFILE)[1].replace("$LEFT_OUT", left_out)
    kept = [line for line in PYPROJECT["project"]["dependencies"] if not re.search(dropped, line)]
    assert len(kept) == len(DEPENDENCIES) - len(NOT_IN_IMAGE)
    assert not brought_by(map(Requirement, kept)) & set(NOT_IN_IMAGE.values())


def test_what_runs_in_the_image_needs_nothing_that_it_leaves_out():
    script = f"""{AS_IN_THE_IMAGE}
import kvscope.cli.main, kvscope.controllers.run, kvscope.sources.job
import {INSTALL_MODULE}, {FETCHER_MODULE}.__main__
kvscope.cli.main.build()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("command", ["demo", "sandbox up", "simulate trace.jsonl --plot reuse.png"])
def test_in_the_image_a_command_that_needs_more_says_so_in_one_line(command, tmp_path):
    script = f"{AS_IN_THE_IMAGE}; from kvscope.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, *command.split()], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 2
    assert re.fullmatch(
        r"error: this command needs \S+, which the image leaves out; run it .*\n", done.stderr
    )
