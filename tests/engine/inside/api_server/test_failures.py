"""vLLM's own ways of failing to start, and its own words for them."""

import inspect
import logging
import multiprocessing
import sys
from multiprocessing.process import BaseProcess
from unittest import mock

import pytest
from vllm.config import CacheConfig, ModelConfig
from vllm.v1.engine import core
from vllm.v1.executor import multiproc_executor
from vllm.v1.worker.utils import request_memory

from kvscope_runtime.gate.lifecycle import failures
from kvscope_runtime.gate.lifecycle.causes import advice_for
from kvscope_runtime.vllm_bridge.compat import releases
from tests.support.models import tiny_model, write_files


@pytest.fixture
def watching(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv(failures._FOLDER, "")
    monkeypatch.setattr(BaseProcess, "run", BaseProcess.run)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    make_record = logging.getLogRecordFactory()
    failures.begin()
    yield
    logging.setLogRecordFactory(make_record)


@pytest.mark.parametrize(
    ("owner", "main"),
    [(core.EngineCoreProc, "run_engine_core"), (multiproc_executor.WorkerProc, "worker_main")],
)
def test_the_exception_of_each_kind_of_process_reaches_the_launcher(watching, monkeypatch, owner, main):
    config = mock.Mock(logging_config=None, kv_transfer_config=None)
    config.parallel_config = mock.Mock(data_parallel_size=1, numa_bind=False, assigned_physical_gpu_ids=None)
    monkeypatch.setattr(owner, "__init__", mock.Mock(side_effect=OSError("no such shard")))
    arguments = {"vllm_config": config, "ready_pipe": mock.Mock()}
    process = multiprocessing.get_context("fork").Process(
        target=getattr(owner, main), kwargs=arguments, name="It"
    )
    process.start()
    process.join(60)
    said = failures.root_cause(RuntimeError("See root cause above."))
    assert said.startswith("It failed in ")
    assert said.endswith("with OSError: no such shard")


def advice(function, *args, **kwargs):
    with pytest.raises(ValueError, match=r".") as raised:
        function(*args, **kwargs)
    return advice_for(" ".join(str(raised.value).split()))


def test_too_little_free_memory():
    device = mock.Mock(total_memory=80 << 30, free_memory=1 << 30, device_="cuda:0")
    assert "too little of the GPU's memory is free" in advice(
        request_memory, device, CacheConfig(gpu_memory_utilization=0.9)
    )


def test_a_context_too_long_for_the_model(tmp_path):
    folder = str(write_files(tmp_path, tiny_model()))
    assert "Set engine.maxModelLen to 4096 or less" in advice(ModelConfig, model=folder, max_model_len=9000)


@pytest.mark.parametrize(
    ("free", "words"), [(0, "no room for the KV cache"), (1 << 20, "Set engine.maxModelLen to 992 or less")]
)
def test_a_pool_that_is_too_small(monkeypatch, free, words):
    planning = releases.module("vllm.v1.core.kv_cache_planning", "vllm.v1.core.kv_cache_utils")
    check = planning._check_enough_kv_cache_memory
    if "get_needed_memory" in (names := inspect.signature(check).parameters):
        assert words in advice(check, free, lambda: 4 << 20, 4096, lambda _: 992, *[""] * ("hint" in names))
        return
    config = mock.Mock(model_config=mock.Mock(max_model_len=4096))
    monkeypatch.setattr(planning, "_more_kv_cache_memory_hint", lambda *_, **__: "")
    monkeypatch.setattr(planning, "_max_memory_usage_bytes_from_groups", lambda *_: 4 << 20)
    monkeypatch.setattr(planning, "_estimate_max_model_len_from_groups", lambda *_: 992)
    assert words in advice(check, None, config, [], free)
