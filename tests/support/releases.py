"""The releases that users may be running, each installed from this repository's history, and today's."""

import contextlib
import io
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from kvscope.sandbox.installs import cached, uv
from kvscope.sandbox.node.images import RUNTIME_IMAGE, load_image
from kvscope.sandbox.processes import answers, free_port
from kvscope.sandbox.supervisor import start_operator

ROOT = Path(__file__).parents[2]

RELEASES = {"0.1.0": "62d1c70eba510a890f870434e58298b4f4251ad1"}
"""The commit of each. An upgrade from every one of them is tested."""


@dataclass(frozen=True)
class Release:
    image: str
    source: Path
    prefix: Path
    """The Python environment that stands in for its image."""

    def runtime(self):
        return python_files(self.source / "runtime")

    @contextlib.contextmanager
    def operating(self, sandbox):
        """Applies its CRDs to a bare sandbox, and runs its operator for the length of the block."""
        load_image(sandbox.state, self.image, python=self.prefix / "bin" / "python")
        files = (self.source / "crds").glob("*.yaml")
        found = [each for file in files for each in yaml.safe_load_all(file.read_text())]
        sandbox.kubectl.install_crds([each for each in found if each["kind"] == "CustomResourceDefinition"])
        address = f"127.0.0.1:{free_port()}"
        with start_operator(sandbox.state, address, image=self.image) as operator:
            operator.wait_until(lambda: answers(f"http://{address}/readyz"))
            yield
            assert operator.popen.poll() is None, f"the operator has exited; see {operator.log}"
            operator.stop(grace=30)


TODAY = Release(RUNTIME_IMAGE, ROOT, Path(sys.prefix))


def python_files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.py")}


def installed(version):
    """With the dependencies that it pinned. Skips the test in a clone that lacks its commit."""
    commit = RELEASES[version]
    if not _has(commit):
        pytest.skip(f"this clone lacks {commit[:7]}, release {version}; run `git fetch origin {commit}`")

    def build(folder):
        archive = subprocess.check_output(["git", "archive", "--format=zip", commit], cwd=ROOT)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder / "source")
        uv("venv", "--python", sys.executable, folder / "venv")
        uv("pip", "install", "--python", folder / "venv", folder / "source")

    folder = cached("release", inputs=[commit, sys.version, sys.base_prefix], build=build)
    return Release(f"sandbox.invalid/kvscope:{version}", folder / "source", folder / "venv")


def _has(commit):
    """Any other failure of git is an error, so that it cannot pass for a reason to skip."""
    if not (ROOT / ".git").exists():
        return False
    command = ["git", "rev-parse", "--verify", "--quiet", f"{commit}^{{commit}}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return done.returncode == 0
