"""What a team learns from its pod's records: what broke a prefix, and how large a cache it needs."""

import json

import pytest

from kvscope.cli.top.scraping import Scrape, parse
from kvscope.cli.top.usage import usage_of
from kvscope.plan.access.sharing import Sharing
from kvscope_runtime.contract.bundle import PrefixVariant, PublicPrefix
from tests.support import bundles
from tests.support.agents import APIS, body_for, reversed_keys, tools, with_strict
from tests.support.cli import kvscope
from tests.support.engine import BLOCK, cached, text

TOOLS = tools(2)


def explained(pod, response):
    return " ".join(kvscope("explain", pod.record(response)["request_id"], "-f", pod.log).stdout.split())


@pytest.mark.parametrize("path", APIS)
def test_noise_in_the_tools_is_named_and_a_variant_wins_the_prefix_back(pod, path):
    name, system = text(8), text(256)
    tenants = bundles.private(name, f"{name}-2")

    def send(tenant, tools):
        return pod.post(tenant, path, body_for(path, ["Hello"], system=system, tools=tools))

    pod.apply(**tenants, public_prefixes=[PublicPrefix(name="p", system=system, tools=TOOLS)])
    noisy = send(name, with_strict(TOOLS, False))
    assert noisy.headers["x-prefix-break"] == "tools; change=strict"
    assert "add a variant with strict to the public prefix p" in explained(pod, noisy)
    assert send(f"{name}-2", reversed_keys(TOOLS)).headers["x-prefix-break"] == "tools; change=key-order"

    prefix = PublicPrefix(name="p", system=system, tools=TOOLS, variants=[PrefixVariant(strict=False)])
    pod.apply(**tenants, public_prefixes=[prefix])
    record = pod.record(send(f"{name}-2", with_strict(TOOLS, False)))
    assert record["public_tokens"] > record["prompt_tokens"] - 2 * BLOCK > pod.record(noisy)["public_tokens"]


def test_a_timestamp_at_the_start_is_named_and_its_tenant_is_flagged(pod):
    pod.apply(**bundles.private("stamped", "steady"))
    system = text(300)
    for second in range(20):
        late = pod.chat("stamped", "Hello", system=f"{second:02} s past noon. {system}")
        steady = pod.chat("steady", text(8), system=system)
    assert (cached(late), cached(steady) >= 288) == (0, True)
    assert "its system prompt began differently" in explained(pod, late)
    scrape = Scrape(pods={"chat-0": parse(pod.admin.get("/metrics").text)})
    usage = {each.tenant: each for each in usage_of("chat", Sharing(), scrape, since=None).tenants}
    assert (usage["stamped"].opening_never_repeats, usage["steady"].opening_never_repeats) == (True, False)
    assert usage["stamped"].prefix_breaks == {"system start": 19}


def test_records_replay_to_what_the_pod_reused_and_match_in_no_other_scope(pod):
    tenants, prompt, other = bundles.private("a", "b"), text(257), text(129)
    pod.apply(**tenants)
    assert "fingerprints" not in pod.record(pod.complete("a", text(257)))
    pod.apply(**tenants, fingerprint_tokens=64)
    responses = [
        pod.complete("a", prompt),
        pod.complete("a", prompt[:128] + text(129)),
        pod.complete("b", prompt),
        pod.complete("a", prompt, cache_salt="apart"),
        pod.complete("a", prompt, headers={"Cache-Control": "no-store"}),
        pod.complete("a", [prompt, other], n=2, temperature=1),
    ]
    records = [pod.record(response) for response in responses]
    first, fork, foreign, apart, unkept, batch = (
        [
            [each["blocks"][at : at + 8] for at in range(0, len(each["blocks"]), 8)]
            for each in r["fingerprints"]
        ]
        for r in records
    )
    own = set(first[0])
    assert [len(own & set(each[0])) for each in (first, fork, foreign, apart, unkept)] == [4, 2, 0, 0, 0]
    assert (batch[0], len(batch), len(batch[1]), unkept) == (first[0], 2, 2, [[]])

    log = "\n".join(map(json.dumps, records))
    result = json.loads(kvscope("simulate", "-", "--json", stdin=log).stdout)
    assert result["kvscope"] == pytest.approx(result["recorded"]) == (128 + 256) / (6 * 257 + 129)
    assert result["blocks"] * 64 == pytest.approx(32 * 1024, abs=64)
    recommended = kvscope("simulate", "-", "--recommend", "--token-bytes", 1024, stdin=log).stdout
    assert "2 objects valid" in kvscope("validate", "-f", "-", stdin=recommended).stdout
