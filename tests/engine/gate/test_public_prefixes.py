"""Public prefixes, rendered by a template that prints the date."""

from kvscope_runtime.contract.bundle import PublicPrefix
from tests.support import bundles
from tests.support.engine import BLOCK, cached, text
from tests.support.waiting import eventually

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]


def test_one_copy_serves_every_tenant_and_the_rest_stays_private(pod):
    system, question = text(512), text(200)
    names = [f"t{number}" for number in range(20)]
    pod.apply(**bundles.private(*names), public_prefixes=[PublicPrefix(name="p", system=system)])
    records = [pod.record(pod.chat(name, question, system=system)) for name in names]
    (shared,) = {record["public_tokens"] for record in records}
    assert 512 <= shared < 512 + 2 * BLOCK
    assert {record["matched_tokens"] for record in records} == {shared}
    assert cached(pod.chat(names[0], question, system=system)) >= shared + 192
    assert pod.metric("kvscope_public_blocks") == shared / BLOCK
    assert pod.metric("kvscope_public_prefix_ready", prefix="p") == 1


def test_tools_are_part_of_a_prefix(pod):
    system = text(256)
    pod.apply(**bundles.private("a"), public_prefixes=[PublicPrefix(name="p", system=system, tools=TOOLS)])
    assert pod.record(pod.chat("a", "hello", system=system, tools=TOOLS))["public_tokens"] > 256 + BLOCK
    assert cached(pod.chat("a", "hello", system=system)) == 0


def test_a_changed_text_under_one_name_replaces_the_old(pod):
    tenants, old, new = bundles.private("a", "b"), text(256), text(256)
    pod.apply(**tenants, public_prefixes=[PublicPrefix(name="p", system=old)])
    assert cached(pod.chat("a", "hello", system=old)) >= 256
    pod.apply(**tenants, public_prefixes=[PublicPrefix(name="p", system=new)])
    assert pod.record(pod.chat("a", "hello", system=new))["public_tokens"] >= 256
    assert cached(pod.chat("b", "hello", system=old)) == 0
    pod.apply(**tenants)
    eventually(lambda: pod.metric("kvscope_public_blocks") == 0)


def test_a_prefix_that_cannot_be_shared_says_why(pod):
    marked = "Zq" + text(5000)
    prefixes = [
        PublicPrefix(name="good", system=text(100)),
        PublicPrefix(name="over-the-share", system=text(3000)),
        PublicPrefix(name="over-the-context", system=marked),
        PublicPrefix(name="bad-tools", system=text(100), tools=[{"type": "nonsense"}]),
    ]
    progress = pod.apply(**bundles.private("a"), public_prefixes=prefixes, public_share=0.05).public_prefixes
    assert [each.state for each in progress.values()] == ["ready", "failed", "failed", "failed"]
    assert "share for public prefixes" in progress["over-the-share"].message
    assert "maxModelLen" in progress["over-the-context"].message
    assert marked[:20] not in str(progress) + pod.log.read_text()
