"""The fetcher as a pod runs it: a process that follows a file."""

import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from kvscope.sandbox.hub import HubReply
from kvscope_runtime.contract import pod
from kvscope_runtime.contract.artifacts import Access
from tests.support.models import tiny_adapter, tiny_model
from tests.support.sources import FetcherPod, file_requests, on_hub, stored
from tests.support.waiting import eventually

MODEL = tiny_model()


@pytest.fixture
def fetcher(tmp_path):
    return FetcherPod(tmp_path)


def adapter(hub, seed):
    return on_hub(hub, f"org/adapter{seed}", tiny_adapter(seed), role="adapter")


def test_the_store_follows_the_plan_and_sigterm_ends_the_fetcher(hub, fetcher):
    model, old, new = on_hub(hub, "org/model", MODEL), adapter(hub, 1), adapter(hub, 2)
    with fetcher.start() as process:
        fetcher.plan(model, old)
        eventually(lambda: fetcher.has(model) and fetcher.has(old))
        assert stored(fetcher.store, model.artifact) == MODEL

        fetcher.plan_file.write_bytes(b"not a plan")
        eventually(lambda: "cannot be read" in process.log.read_text())
        assert fetcher.has(old)

        fetcher.plan(model, new, keep_dropped=0)
        eventually(lambda: fetcher.has(new) and not fetcher.has(old))
        assert len(file_requests(hub, "model.safetensors")) == 1
        process.popen.terminate()
        assert process.popen.wait(20) == 0


def test_a_hanging_or_refused_download_holds_up_no_other_and_heals(hub, fetcher):
    hanging, refused, good = (adapter(hub, seed) for seed in range(3))
    release = threading.Event()
    hub.intercept = lambda request, reply: ("adapter0" in request.path and release.wait(120), reply)[1]
    hub.repository("org/adapter1").token = "s3cret"
    fetcher.plan(hanging, refused, good)
    with fetcher.start() as process:
        eventually(lambda: fetcher.has(good))
        assert eventually(lambda: fetcher.failure(refused)).reason == "AccessDenied"
        assert not fetcher.has(hanging)

        fetcher.plan(hanging, refused.model_copy(update={"access": Access(secret={"token": "s3cret"})}), good)
        eventually(lambda: fetcher.has(refused) and not fetcher.failure(refused))
        process.popen.terminate()
        assert process.popen.wait(20) == 0
    release.set()
    assert "s3cret" not in process.log.read_text()


def test_a_failure_is_retried(hub, fetcher):
    model = on_hub(hub, "org/model", MODEL)
    hub.intercept = lambda *_: HubReply(503)
    fetcher.plan(model)
    with fetcher.start():
        assert eventually(lambda: fetcher.failure(model)).reason == "SourceUnavailable"
        hub.intercept = None
        eventually(lambda: fetcher.has(model) and not fetcher.failure(model))


def test_a_rate_limit_is_waited_out(hub, fetcher):
    model, times = on_hub(hub, "org/model", MODEL), []

    def limit_once(request, reply):
        if not request.path.endswith(".safetensors"):
            return reply
        times.append(time.monotonic())
        return reply if len(times) > 1 else HubReply(429, {"Retry-After": "2"})

    hub.intercept = limit_once
    fetcher.plan(model)
    with fetcher.start():
        eventually(lambda: fetcher.has(model))
    assert times[1] - times[0] >= 2


def test_a_download_killed_midway_resumes(hub, fetcher):
    weights = os.urandom(24 << 20)
    model = on_hub(hub, "org/model", {**MODEL, "model.safetensors": weights})

    def half_then_silence(request, reply):
        if request.path.endswith(".safetensors"):  # Promises it all, sends half, and keeps the line open.
            return replace(reply, headers={"Content-Length": str(len(weights))}, length=len(weights) // 2)
        return reply

    hub.intercept = half_then_silence
    fetcher.plan(model)
    with fetcher.start():
        [partial] = eventually(lambda: list(fetcher.store.glob("partial/*/model.safetensors")))
        eventually(lambda: partial.stat().st_size >= 8 << 20)
    assert not fetcher.has(model)

    hub.intercept, kept = None, partial.stat().st_size
    with fetcher.start():
        eventually(lambda: fetcher.has(model))
    assert stored(fetcher.store, model.artifact)["model.safetensors"] == weights
    assert file_requests(hub, "model.safetensors")[-1].headers["range"].startswith(f"bytes={kept}-")


def test_concurrent_jobs_fill_a_shared_store_once_and_a_broken_adapter_fails_none(hub, tmp_path):
    model, broken = on_hub(hub, "org/model", MODEL), adapter(hub, 1)
    hub.repository("org/adapter1").token = "other"
    jobs = [FetcherPod(tmp_path / str(n), store=tmp_path / "claim", holder=f"chat-{n}") for n in range(3)]
    with ExitStack() as stack:
        for job in jobs:
            job.plan(model, broken)
        processes = [stack.enter_context(job.start("--once")) for job in jobs]
        assert [process.popen.wait(120) for process in processes] == [0, 0, 0]
    assert stored(tmp_path / "claim", model.artifact) == MODEL
    assert len(file_requests(hub, "model.safetensors")) == 1


def test_a_job_that_cannot_get_the_model_ends_with_the_cause(hub, fetcher):
    model = on_hub(hub, "org/model", MODEL)
    hub.repository("org/model").token = "other"
    fetcher.plan(model)
    with fetcher.start("--once") as process:
        assert process.popen.wait(120) == 1
    assert process.log.read_text().splitlines()[-1].startswith("AccessDenied: access to hf://org/model@")


def test_the_installed_runtime_can_be_imported_from_its_folder(tmp_path):
    for _ in range(2):
        subprocess.run([sys.executable, "-m", pod.INSTALL_MODULE, tmp_path], check=True)
    assert not list(tmp_path.rglob("*.pyc"))
    code = "import kvscope_runtime.contract.pod as pod; print(pod.__file__)"
    output = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONPATH": tmp_path}, text=True)
    assert output.startswith(str(tmp_path))
