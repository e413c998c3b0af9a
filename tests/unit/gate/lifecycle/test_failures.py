"""The real launcher, around a pretended vLLM whose spawned processes fail as the real one's do."""

import os
import sys

import pytest

from kvscope_runtime.contract.pod import REFUSAL
from kvscope_runtime.gate.access.salts import random_salt
from kvscope_runtime.gate.lifecycle import failures
from kvscope_runtime.gate.lifecycle.causes import advice_for
from tests.support.engine import EnginePod
from tests.support.models import write_files

VLLM = b"""
import processes
processes.spawn(processes.core, "EngineCore")
raise RuntimeError("Engine core initialization failed. See root cause above. Failed core proc(s): {}")
"""
PROCESSES = b"""
import logging, multiprocessing

def spawn(target, name):
    process = multiprocessing.get_context("spawn").Process(target=target, name=name)
    process.start()
    process.join()

def plugins():
    try:
        import no_such_plugin
    except ImportError:
        logging.exception("Going on without it")

def core():
    plugins()
    spawn(worker, "VllmWorker-1")
    raise Exception("WorkerProc initialization failed. See stack trace for root cause.")

def worker():
    try:
        plugins()
        raise KeyError("layers.0.weight")
    except Exception:
        logging.exception("WorkerProc failed to start.")
"""


def test_the_last_line_has_the_exception_of_a_spawned_cores_spawned_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.engine.engine_environment", lambda **_: dict(os.environ))
    monkeypatch.setattr("tests.support.engine.vllm_python", lambda: sys.executable)
    site = write_files(tmp_path / "site", {"vllm/__init__.py": VLLM, "processes.py": PROCESSES})
    pod = EnginePod(tmp_path, env={"PYTHONPATH": str(site)})
    pod.start()
    try:
        assert pod.process.popen.wait(60) == 1
    finally:
        pod.stop()
    assert pod.log.read_text().splitlines()[-1] == (
        f"{REFUSAL}vLLM failed to start: "
        "VllmWorker-1 failed in processes.py:23 with KeyError: 'layers.0.weight'"
    )


@pytest.fixture
def begun(tmp_path, monkeypatch):
    monkeypatch.setattr(failures, "watch", lambda: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv(failures._FOLDER, "")
    failures.begin()


def test_no_salt_is_quoted_and_no_message_once_the_engine_has_had_a_prompt(begun, tmp_path):
    salt = random_salt()
    assert failures.root_cause(KeyError(f"kvscope/{salt}")).endswith("KeyError: 'kvscope/…'")
    failures.stop_quoting()
    failures._leave_note(RuntimeError("CUDA out of memory, at 'the secret plan'"))
    said = failures.root_cause(ValueError("the secret plan"))
    assert said.startswith("Out of memory on the GPU.")
    assert said.endswith("RuntimeError: <withheld>")
    assert not any("secret" in path.read_text() for path in tmp_path.glob("*/*"))


def test_a_known_cause_wins_over_a_quicker_echo_and_fits_the_kubelets_tail(begun):
    failures._leave_note(RuntimeError("Connection closed by peer"))
    error = RuntimeError("warm-up failed " * 500)
    error.__cause__ = MemoryError()
    failures._leave_note(error)
    said = failures.root_cause()
    assert said.startswith("Out of memory on the host.")
    assert len(said) < 1024


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "Lower cache.sizePerDevice"),
        ("Worker failed with error 'CUDA error: out of memory', please check", "Out of memory on the GPU"),
        ("The NVIDIA driver on your system is too old (found version 12020).", "driver is too old"),
        ("CUDA driver version is insufficient for CUDA runtime version", "driver is too old"),
        ("CUDA error: the provided PTX was compiled with an unsupported toolchain.", "driver is too old"),
        ("Error 804: forward compatibility was attempted on non supported HW", "driver is too old"),
        ("Error 803: system has unsupported display driver / cuda driver combination", "engine.image"),
        ("CUDA error: no kernel image is available for execution on the device", "no kernels for this GPU"),
        ("Found no NVIDIA driver on your system.", "sees no GPU"),
        ("See root cause above. Failed core proc(s): {'EngineCore': -9}", "resources.limits.memory"),
    ],
)
def test_the_errors_of_torch_and_cuda_have_a_remedy(error, advice):
    assert advice in advice_for(error)
    assert advice_for("See root cause above. Failed core proc(s): {'EngineCore': 1}") == ""
