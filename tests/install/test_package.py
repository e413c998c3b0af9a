"""The wheel, and what the image keeps of its dependencies."""

import re
import subprocess
import sys
import zipfile
from importlib import metadata

from packaging.requirements import Requirement
from uv import find_uv_bin

from kvscope_runtime.contract.pod import FETCHER_MODULE, INSTALL_MODULE
from manifests.generate import ROOT

PROJECT = ROOT.parent


def test_the_wheel_holds_every_file_of_both_packages(tmp_path):
    subprocess.run([find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", tmp_path, PROJECT], check=True)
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


def brought_by(name, extras=(), *, seen):
    for requirement in map(Requirement, metadata.requires(name) or ()):
        applies = (requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if (not requirement.marker or any(applies)) and requirement.name not in seen:
            seen.add(requirement.name)
            brought_by(requirement.name, requirement.extras, seen=seen)
    return seen


def test_a_plain_install_brings_neither_torch_nor_vllm():
    brought = brought_by("kvscope", seen=set())
    assert {"kopf", "botocore"} <= brought
    assert not [name for name in brought if name.lower().startswith(("torch", "vllm", "nvidia"))]


def test_what_runs_in_the_image_needs_nothing_that_it_leaves_out():
    left_out = re.search(r'LEFT_OUT="(.*)"', (ROOT / "Dockerfile").read_text())[1].split("|")
    script = f"""
import sys
sys.modules.update(dict.fromkeys({[name.removeprefix("py-") for name in left_out]}))
import kvscope.cli.main, kvscope.controllers.run, kvscope.sources.job
import {INSTALL_MODULE}, {FETCHER_MODULE}.__main__
kvscope.cli.main.build()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
