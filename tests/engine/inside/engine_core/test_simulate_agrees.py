from dataclasses import replace

import pytest

from kvscope.cli.simulate import replay
from kvscope.cli.simulate.tenants import salted
from kvscope_runtime.contract.bundle import Amount, Budget
from tests.benchmarks.agreement import on_the_scheduler
from tests.support import workloads

SIZE = {"blocks": 300, "block_size": workloads.BLOCK_SIZE}
# Some prompts end with a whole block, which vLLM computes again and stores twice.
PROMPTS = [
    prompt if index % 5 else replace(prompt, tokens=len(prompt.blocks) * workloads.BLOCK_SIZE)
    for index, prompt in enumerate(workloads.prompts("popular", count=1200, tenants=4))
]


def test_simulated_stock_is_vllms_own_scheduler_request_by_request():
    simulated = replay.stock(salted(PROMPTS), **SIZE)
    assert on_the_scheduler(PROMPTS, stock=True, **SIZE) == simulated
    assert sum(simulated)


@pytest.mark.parametrize("budget", [None, Budget(guaranteed=Amount(share=0.2), limit=Amount(share=0.3))])
def test_simulated_kvscope_is_the_real_one_request_by_request(budget):
    simulated = replay.kvscope(salted(PROMPTS), budget=budget, **SIZE)
    assert on_the_scheduler(PROMPTS, stock=False, budget=budget, **SIZE) == simulated
    assert sum(simulated) > sum(replay.kvscope(salted(PROMPTS), budget=budget, eviction="LRU", **SIZE))
