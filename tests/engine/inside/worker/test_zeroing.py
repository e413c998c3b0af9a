"""Zeroing, on tensors that vLLM's own code has laid out in each way that it knows."""

import pickle

import pytest
import torch
from vllm.v1 import kv_cache_interface as kv

from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.worker.zeroing import block_views, zero
from tests.support.rig import Rig, stamp

BLOCKS, LAYERS = 6, 3


def views_of(spec, layout, kernel_block_size=None):
    """The raw bytes, all ones, and each layer's view of them."""
    page = spec.page_size_bytes
    raw = torch.ones(LAYERS * BLOCKS * page, dtype=torch.int8)
    layer_stride, block_stride, *_ = kv.compute_layout_strides(spec, BLOCKS, LAYERS, layout)
    tensor = kv.KVCacheTensor(len(raw), list("abc"), layer_stride, block_stride)
    return raw, kv.create_kv_cache_views(raw, spec, BLOCKS, layout, tensor, kernel_block_size)


def attention(dtype):
    return kv.AttentionSpec(block_size=8, num_kv_heads=2, head_size=6, dtype=dtype)


def check(raw, layers):
    views = block_views(layers, BLOCKS)
    assert len(views) == 1
    zero(views, [1, 4])
    assert int(raw.count_nonzero()) == len(raw) * (BLOCKS - 2) // BLOCKS
    for layer in layers:
        blocks = layer.contiguous().view(torch.uint8).view(BLOCKS, -1)
        assert [int(block.max()) for block in blocks] == [int(b.min()) for b in blocks] == [1, 0, 1, 1, 0, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("layout", list(kv.KVCacheLayout), ids=lambda layout: layout.name)
def test_all_of_a_block_is_zeroed_and_none_of_another(layout, dtype):
    check(*views_of(attention(dtype), layout))


def test_a_block_that_the_kernel_splits_is_zeroed_whole():
    check(*views_of(attention(torch.bfloat16), kv.KVCacheLayout.LBHNC, kernel_block_size=2))


def test_a_mamba_state_is_zeroed():
    spec = kv.MambaSpec(block_size=8, shapes=((3, 5), (4,)), dtypes=(torch.bfloat16, torch.float32))
    check(*views_of(spec, kv.KVCacheLayout.LBHNC))


def test_an_unknown_layout_is_not_guessed_at():
    with pytest.raises(ValueError, match="for 6 blocks"):
        block_views([torch.ones(2, BLOCKS, 4)], BLOCKS)


def test_the_list_reaches_workers_in_other_processes():
    rig = Rig()
    rig.add(stamp("a"), range(6))
    assert getattr(pickle.loads(pickle.dumps(rig.scheduler.schedule())), wire.BLOCKS_TO_ZERO) == [0, 1, 2]
