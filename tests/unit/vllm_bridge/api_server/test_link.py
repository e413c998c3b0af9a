import gc
from types import SimpleNamespace

import pytest

from kvscope_runtime.contract.bundle import Amount, Budget
from kvscope_runtime.contract.engine import CachePolicy, Outcome, PublicTokens, ScopeRule, Stamp
from kvscope_runtime.vllm_bridge.api_server import link
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.compat.patches import Patches

STAMP = Stamp("salt", 'tenant/"a"', "1", "caller", "uid", "sha256:1", bypass=True)


def fitting():
    """vLLM is not here to be looked at."""
    patches = Patches()
    patches.misfit = lambda hook: None
    return patches


def engine_client(scheduler_cls=link.SCHEDULER_CLS):
    return SimpleNamespace(
        vllm_config=SimpleNamespace(scheduler_config=SimpleNamespace(scheduler_cls=scheduler_cls)),
        output_processor=SimpleNamespace(process_outputs=lambda outputs: SimpleNamespace(reqs_to_abort=[])),
    )


def test_a_stamp_replaces_whatever_the_client_sent_and_keeps_its_trace():
    headers = {"traceparent": "00-1", wire.STAMP_HEADER: "forged"}
    request = SimpleNamespace(cache_salt="mine", trace_headers=headers, block_hashes=[b"unsalted"])
    ticket = link.Ticket(print)
    link.stamp(request, STAMP, ticket, width=3, rank=0)
    header = request.trace_headers[wire.STAMP_HEADER]
    assert wire.decode_stamp(request.cache_salt, header) == (STAMP, ticket.number, 3)
    assert wire.decode_stamp(STAMP.salt, header) is None
    assert (request.trace_headers["traceparent"], request.block_hashes) == ("00-1", None)


def test_an_outcome_reaches_only_its_own_ticket_and_a_fault_there_stops_nothing():
    client, heard = engine_client(), []
    link.listen(client, fitting())
    faulty, gone, ours = (
        link.Ticket(lambda _: 1 / 0),
        link.Ticket(heard.append).number,
        link.Ticket(heard.append),
    )
    gc.collect()
    outputs = [
        SimpleNamespace(trace_headers={wire.OUTCOME_HEADER: wire.encode_outcome(Outcome(n, 0, 0, "cold"), n)})
        for n in (faulty.number, gone, ours.number)
    ]
    client.output_processor.process_outputs([*outputs, SimpleNamespace(trace_headers=None)])
    assert heard == [Outcome(ours.number, 0, 0, "cold")]


def test_another_scheduler_is_refused():
    with pytest.raises(RuntimeError, match=r"vLLM chose the scheduler vllm_tpu\.Scheduler"):
        link.listen(engine_client("vllm_tpu.Scheduler"), fitting())


def test_a_policy_crosses_whole():
    budget = Budget(guaranteed=Amount(share=0.25), limit=Amount(tokens=9), max_wait=0.5)
    policy = CachePolicy(
        {"a": ScopeRule("1", budget), "b": ScopeRule("2", Budget()), "c": ScopeRule("3", budget)},
        frozenset({"sha256:1"}),
        (PublicTokens("key", (1, 2, 3), "sha256:1"),),
        0.5,
        "Adaptive",
    )
    assert wire.decode_policy(wire.encode_policy(policy)) == policy
