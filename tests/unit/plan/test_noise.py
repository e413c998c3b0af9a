"""Variants of a public prefix restart nothing. Rewrites make a new version."""

from kvscope_runtime.contract import features
from kvscope_runtime.contract.bundle import PrefixVariant
from tests.support.simulation import config_map

VARIANTS = [
    {"strict": False, "reasoningEffort": "low", "chatTemplateKwargs": {"enable_thinking": False}},
    {"sortedKeys": True, "toolsConfigMapKeyRef": {"name": "texts", "key": "tools"}},
]
PREFIXES = [{"name": "agent", "system": "hello", "variants": VARIANTS}]


def test_variants_reach_the_pods_of_the_same_version(sim):
    sim.apply(config_map("texts", tools='[{"z": 1}]'))
    before = sim.serve().bundles().bundle.version
    sim.patch("CacheNamespace", "chat", spec={"publicPrefixes": PREFIXES}).settle()
    bundle = sim.bundles().bundle
    assert bundle.version == before
    assert bundle.public_prefixes[0].variants == (
        PrefixVariant(strict=False, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}),
        PrefixVariant(sorted_keys=True, tools=[{"z": 1}]),
    )


def test_fingerprints_are_turned_on_without_a_restart_and_an_old_runtime_says_that_it_has_none(sim):
    before, template = sim.serve().bundles().bundle, sim.template()
    sim.reports = {"features": features.FIRST_RELEASE}
    sim.patch("CacheNamespace", "chat", spec={"cache": {"fingerprintTokens": 256}}).settle()
    assert (before.fingerprint_tokens, sim.bundles().bundle.fingerprint_tokens) == (None, 256)
    assert sim.template() == template
    assert "fingerprints" in sim.status("CacheNamespace", "chat", "Stalled")["message"]


def test_an_old_runtime_and_a_variant_that_failed_show_in_the_status(sim):
    progress = {"agent": {"state": "ready", "message": "variants[0]: It cannot be rendered"}}
    sim.reports = {"features": features.FIRST_RELEASE, "public_prefixes": progress}
    sim.apply(config_map("texts", tools="[]")).serve(publicPrefixes=PREFIXES)
    assert "prefixVariants" in sim.status("CacheNamespace", "chat", "Stalled")["message"]
    assert "variants[0]" in sim.status("CacheNamespace", "chat", "PublicPrefixUnavailable")["message"]


def test_rewrites_are_part_of_the_identity_in_any_order_and_an_old_runtime_cannot_start(sim):
    def version(*rewrites):
        sim.patch("CacheNamespace", "chat", spec={"engine": {"rewrites": list(rewrites)}}).settle()
        return sim.bundles().bundle.version

    plain = sim.serve().bundles().bundle.version
    assert version() == plain
    rewritten = version("SortTools", "DropStrictFalse")
    assert rewritten.identity == plain.identity | {"engine.rewrites": "DropStrictFalse,SortTools"}
    assert version("DropStrictFalse", "SortTools").number == rewritten.number == 2
    assert "--needs-kvscope-feature=rewrites" in str(sim.template())
