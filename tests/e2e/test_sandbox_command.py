"""`kvscope sandbox` and `kvscope demo` as a user runs them: they overwrite nothing and leave no process."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from kvscope.sandbox.sandbox import Sandbox
from tests.support.waiting import eventually

pytestmark = pytest.mark.skipif("KVSCOPE_E2E_KUBECONFIG" in os.environ, reason="needs no cluster")

KVSCOPE = [sys.executable, "-m", "kvscope"]


def kvscope(*arguments):
    return subprocess.run([*KVSCOPE, *arguments], capture_output=True, text=True)


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.fixture
def sandbox(tmp_path):
    sandbox = Sandbox(tmp_path / "my sandbox")
    yield sandbox
    sandbox.down()


def test_up_leaves_a_cluster_that_down_ends(sandbox):
    up = kvscope("sandbox", "up", "--dir", sandbox.folder)
    assert up.returncode == 0, up.stderr
    export = next(line for line in up.stdout.splitlines() if "export" in line)
    script = f"{export}; kubectl api-resources --categories=kvscope -o name; kubectl kvscope --help"
    assert "cachenamespaces.kvscope.dev" in subprocess.check_output(["sh", "-ec", script], text=True)
    processes = sandbox.processes()
    assert {"etcd", "kube-apiserver"} <= {process.name() for process in processes}

    for command in (["sandbox", "up"], ["demo"]):
        again = kvscope(*command, "--dir", sandbox.folder)
        assert (again.returncode, "kvscope sandbox down" in again.stderr) == (1, True)
    assert alive(processes) == processes

    assert kvscope("sandbox", "down", "--dir", sandbox.folder).returncode == 0
    assert alive(processes) == []
    assert "No sandbox is running" in kvscope("sandbox", "down", "--dir", sandbox.folder).stdout


@pytest.mark.parametrize("name", ["kubeconfig", "state/notes", "bin/kubectl"])
def test_up_and_down_leave_a_users_files_alone(sandbox, name):
    file = sandbox.folder / name
    file.parent.mkdir(parents=True)
    file.write_text("mine")

    up = kvscope("sandbox", "up", "--dir", sandbox.folder)
    kvscope("sandbox", "down", "--dir", sandbox.folder)

    assert (up.returncode, "choose another --dir" in up.stderr, file.read_text()) == (1, True, "mine")


def test_ctrl_c_while_vllm_starts_leaves_no_process(sandbox):
    with subprocess.Popen(
        [*KVSCOPE, "demo", "--keep", "--dir", sandbox.folder], stdout=subprocess.DEVNULL
    ) as demo:
        try:
            eventually(
                lambda: demo.poll() is not None or list(sandbox.logs.glob("pods/*/engine.*")), timeout=900
            )
            processes = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.send_signal(signal.SIGINT)

    assert demo.returncode == 130
    assert len(processes) >= 6
    eventually(lambda: not alive(processes), timeout=10)
