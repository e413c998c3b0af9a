from dataclasses import replace

import pytest

from kvscope_runtime.cache.layout import Layout
from kvscope_runtime.contract.bundle import Amount, Budget
from tests.benchmarks.agreement import on_the_scheduler, simulated
from tests.support import workloads
from tests.support.families import PUBLISHED, layers_of
from tests.support.rig import NEWER

SIZE = {"blocks": 300, "layout": Layout.plain(workloads.BLOCK_SIZE)}
# Some prompts end with a whole block, which vLLM computes again and stores twice.
PROMPTS = [
    replace(prompt, tokens=prompt.tokens - 100 * (index % 5 == 0), calls_tool=index % 3 == 0)
    for index, prompt in enumerate(workloads.prompts("popular", count=1200, tenants=4))
]


def test_simulated_stock_is_vllms_own_scheduler_request_by_request():
    expected = simulated(PROMPTS, stock=True, **SIZE)
    assert on_the_scheduler(PROMPTS, stock=True, **SIZE) == expected
    assert sum(expected)


@pytest.mark.parametrize("budget", [None, Budget(guaranteed=Amount(share=0.2), limit=Amount(share=0.3))])
def test_simulated_kvscope_is_the_real_one_request_by_request(budget):
    expected = simulated(PROMPTS, stock=False, budget=budget, **SIZE)
    assert on_the_scheduler(PROMPTS, stock=False, budget=budget, **SIZE) == expected
    assert sum(expected) > sum(simulated(PROMPTS, stock=False, budget=budget, eviction="LRU", **SIZE))


@pytest.mark.skipif(not NEWER, reason="0.32 keeps no checkpoint after a prompt's last whole block")
@pytest.mark.parametrize("stock", [True, False], ids=["stock", "kvscope"])
@pytest.mark.parametrize("model", ["gemma-3", "gpt-oss", "qwen-3.5", "llama-4"])
def test_both_agree_on_hybrid_models_too(model, stock):
    layout = layers_of(PUBLISHED[model]).layout(workloads.BLOCK_SIZE)
    expected = simulated(PROMPTS[:400], stock=stock, blocks=500, layout=layout)
    assert on_the_scheduler(PROMPTS[:400], stock=stock, blocks=500, layout=layout) == expected
    assert sum(expected)


@pytest.mark.parametrize("stock", [True, False], ids=["stock", "kvscope"])
def test_both_agree_with_a_memory_tier_too(stock):
    if stock and not NEWER:
        pytest.skip("the simulator has the offloading of 0.36")
    size = SIZE | {"blocks": 100, "stock": stock}
    expected = simulated(PROMPTS[:500], offload=400, **size)
    assert on_the_scheduler(PROMPTS[:500], offload=400, **size) == expected
    assert sum(expected) > 1.5 * sum(simulated(PROMPTS[:500], **size))
