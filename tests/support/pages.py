"""Runs the `sh` blocks of a docs page in one shell, as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from kvscope.sandbox.control_plane import kubernetes_programs
from kvscope.sandbox.processes import kill_group

PROJECT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```(?:sh|bash|shell|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page):
    return _BLOCK.findall((PROJECT / "docs" / page).read_text())


class Page:
    """Leaving it fails unless every block has run. `folder` becomes the reader's clone."""

    def __init__(self, page, folder, *, kubectl=None, programs=(), **variables):
        self.text = (PROJECT / "docs" / page).read_text()
        self._left, self._folder = blocks(page), folder
        for name in ("manifests", "crds"):
            if not (folder / name).exists():
                (folder / name).symlink_to(PROJECT / name)
        path = [*programs, Path(sys.executable).parent, kubernetes_programs(), os.environ["PATH"]]
        variables |= {"PATH": os.pathsep.join(map(str, path)), "KUBECONFIG": str(folder / "kubeconfig")}
        if kubectl:
            (folder / "kubeconfig").write_text(kubectl("config", "view", "--flatten", "--minify"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._shell = subprocess.Popen(
            ["bash", "-eo", "pipefail"], cwd=folder, env=os.environ | variables, process_group=0, **pipes
        )
        if kubectl:
            self.shell(f"kubectl config set-context --current --namespace={kubectl.namespace}")

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        kill_group(self._shell.pid)
        self._shell.communicate()
        assert failure or not self._left, f"these blocks were not run: {self._left}"

    def run(self, words, instead=None):
        """The first block that has these words and has not run. `instead` replaces parts of it."""
        block = next(block for block in self._left if words in block)
        self._left.remove(block)
        for old, new in (instead or {}).items():
            assert old in block
            block = block.replace(old, new)
        return self.shell(block)

    def inline(self, words, then=""):
        """The first command in backticks that has these words."""
        spans = re.findall(r"`([^`\n]+)`", _BLOCK.sub("", self.text))
        command = next(span for span in spans if words in span).replace(r"\|", "|")
        return self.shell(f"{command} {then}")

    def shell(self, script):
        """Gives stdout and stderr together."""
        log = self._folder / "output"
        log.unlink(missing_ok=True)
        self._shell.stdin.write(
            f"eval {shlex.quote(script)} </dev/null >{shlex.quote(str(log))} 2>&1; echo\n"
        )
        self._shell.stdin.flush()
        assert self._shell.stdout.readline(), f"{script}\nfailed with:\n{log.read_text()}"
        return log.read_text()
