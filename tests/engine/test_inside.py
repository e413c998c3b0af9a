"""Runs the tests in `inside/`, which import vLLM, in the engine's Python: one process for each version."""

import functools
import subprocess
from xml.etree import ElementTree

import pytest

from tests.support.inside import INSIDE, ROOT, VERSIONS, engine_environment, vllm_python

FILES = sorted(str(path.relative_to(INSIDE)) for path in INSIDE.rglob("test_*.py"))


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """The JUnit cases of a version. All selected files run at once, since importing vLLM is slow."""
    selected = [item.callspec.params for item in request.session.items if item.path == request.path]

    @functools.cache
    def run(vllm):
        report = tmp_path_factory.mktemp("inside") / "report.xml"
        files = [INSIDE / params["file"] for params in selected if params["vllm"] == vllm]
        options = [f"--junitxml={report}", "-o", "junit_family=xunit1", "--continue-on-collection-errors"]
        done = subprocess.run(
            [vllm_python(), "-m", "pytest", "-q", "--tb=short", *options, *files],
            env=engine_environment(vllm),
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        return cases, (done.stdout + done.stderr)[-8000:]

    return run


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("vllm", VERSIONS)
def test_inside(results, vllm, file):
    every_case, output = results(vllm)
    path = (INSIDE / file).relative_to(ROOT)
    module = ".".join(path.with_suffix("").parts)
    cases = [
        case
        for case in every_case
        if module in (case.get("classname"), case.get("name")) or case.get("file") == str(path)
    ]
    if not cases:
        pytest.fail(f"no test of {path} ran:\n{output}", pytrace=False)
    failures = [
        f"--- {case.get('name')} ---\n{problem.text}"
        for case in cases
        for problem in case
        if problem.tag in ("failure", "error")
    ]
    if failures:
        again = f"To repeat: python -m tests.support.inside {vllm} -m pytest {path}"
        pytest.fail("\n\n".join([*failures, again]), pytrace=False)
    if all(case.find("skipped") is not None for case in cases):
        pytest.skip(f"all of {path} is for another version")
