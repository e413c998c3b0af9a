"""The connector on tensors that vLLM has laid out, and vLLM's own offloading worker under it.

Where there is no GPU, that worker runs with `memmove` for its kernel and with streams that do nothing. So its
pinned region and its addresses are real, and its kernels are not.
"""

import ctypes
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches, CanonicalKVCacheTensor

from kvscope_runtime.vllm_bridge.compat import connector, tier_settings
from kvscope_runtime.vllm_bridge.compat.movers import PlainMover, VllmMover
from kvscope_runtime.vllm_bridge.worker.copies import round_trip
from tests.support.rig import _group, vllm_config

BLOCKS, PAGE = 6, 4 * 8 * 4 * 2
ON_GPU = torch.cuda.is_available()


@pytest.fixture
def kernels(monkeypatch):
    if ON_GPU:
        return
    factory = pytest.importorskip("vllm.v1.kv_offload.cpu.platforms.factory")
    from vllm.v1.kv_offload.cpu import spec
    from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine

    def submit(batch, count):
        for source, target, size in list(zip(batch.src_ptrs, batch.dst_ptrs, batch.sizes, strict=True))[
            :count
        ]:
            ctypes.memmove(int(target), int(source), int(size))

    def engine(**_):
        made = TorchCopyEngine(SimpleNamespace(ptr_dtype=torch.int64), device_to_cpu=False)
        made.new_stream = lambda: mock.Mock(submit=submit, elapsed_seconds=lambda: 0.0)
        return made

    runtime = mock.Mock(spec=factory.get_device_runtime(), create_copy_engine=engine)
    monkeypatch.setattr(spec, "get_device_runtime", lambda: runtime)
    monkeypatch.setattr(spec, "_all_workers_barrier", lambda: None)
    monkeypatch.setattr(connector, "current_platform", mock.Mock(is_cpu=lambda: False))


def registered(layout, *, memory):
    """Two groups over the same bytes, as under vLLM's hybrid manager."""
    config = vllm_config(
        block_size=4, max_model_len=96, asynchronous=False, batch_tokens=512, max_requests=64
    )
    config.kv_transfer_config = tier_settings.transfer_config(memory)
    raw = torch.zeros(BLOCKS * PAGE, dtype=torch.int8, device="cuda" if ON_GPU else "cpu")
    groups = [_group(kind, kind, 4, window=8, chunk=0, drafts=0) for kind in ("window", "full")]
    spec = kv.AttentionSpec(block_size=4, num_kv_heads=1, head_size=8, dtype=torch.float32)
    strides = kv.compute_layout_strides(spec, BLOCKS, 1, layout)[:2]
    tensors = [kv.KVCacheTensor(len(raw), [name], *strides) for name in ("window", "full")]
    layers = {t.layers[0]: kv.create_kv_cache_views(raw, spec, BLOCKS, layout, t, None)[0] for t in tensors}
    cache = kv.KVCacheConfig(BLOCKS, tensors, groups)
    cache.pipeline_stages = [SimpleNamespace(bytes_per_block=PAGE)]
    made = connector.TierConnector(config, KVConnectorRole.WORKER, cache)
    made.register_kv_caches(layers)
    return made, raw.view(BLOCKS, PAGE)


def check(made, raw, kind):
    mover = made.mover
    assert isinstance(mover, kind) and made.slots == len(mover.host[0]) == 8
    assert round_trip(mover)
    raw.copy_(torch.randint(1, 128, raw.shape, dtype=torch.int8))
    before = raw.clone()
    mover.wait([mover.store([4, 1], [7, 2])])
    raw.zero_()
    mover.wait([mover.load([3, 5], [2, 7])])
    assert mover.finished()
    assert torch.equal(raw[[3, 5]], before[[1, 4]]) and not raw[[0, 1, 2, 4]].any()
    assert torch.equal(torch.cat([each[7] for each in mover.host]), before[4].cpu())
    made.shutdown()


@pytest.mark.skipif(ON_GPU, reason="for the CPU build")
def test_the_cpu_build_copies_whole_blocks():
    check(*registered(kv.KVCacheLayout.LBHNC, memory=8 * 4096), PlainMover)


def test_vllms_own_worker_copies_whole_blocks_to_the_rows_that_kvscope_reads(kernels):
    check(*registered(kv.KVCacheLayout.LBHNC, memory=8 * 4096), VllmMover)


def test_the_rows_are_found_in_an_older_releases_worker(monkeypatch):
    older = pytest.importorskip("vllm.v1.kv_offload.cpu.gpu_worker")
    monkeypatch.setattr(older, "PIN_MEMORY", False)
    device = mock.Mock(dtype=torch.int8, ndim=2, is_cuda=True, shape=(BLOCKS, PAGE))
    device.view.return_value = device
    caches = CanonicalKVCaches([CanonicalKVCacheTensor(device, PAGE)], [[CanonicalKVCacheRef(0, PAGE)]])
    [rows] = VllmMover(older.CPUOffloadingWorker(caches, 1, 8), caches).host
    assert (rows.shape, rows.device.type) == ((8, PAGE), "cpu")


def test_the_start_up_proof_fails_if_the_rows_are_not_where_the_copies_go():
    mover = PlainMover([torch.zeros((2, 8), dtype=torch.int8)], slots=2)
    assert round_trip(mover)
    mover.host = [each.clone() for each in mover.host]
    assert not round_trip(mover)
