"""Whatever is in one object, an unrelated Tenant is revoked and the plan comes to rest.

One field at a time, so that none hides another. `tests/cluster/test_odd_input.py` adds the API server.
"""

import random
import secrets

import pytest

from kvscope.api.kinds import KINDS
from kvscope.plan import serving
from kvscope.plan.access import credentials
from kvscope.plan.content import adapters, drafts, pins
from kvscope.plan.rollout import workload
from kvscope.plan.status import access_status
from kvscope.sandbox.resources import resource, secret
from tests.support import oddities
from tests.support.simulation import config_map
from tests.support.stage import key_of

LORA = {"adapter_config.json": "config", "adapter_model.safetensors": "weights"}
SPECIMENS = oddities.specimens("chat", model="chat", source=lambda name: {"uri": f"hf://org/{name}"})
CHAT = ("CacheNamespace", "chat")


@pytest.fixture
def sim(sim):
    sim.sources["hf://org/lora"] = LORA
    return sim.apply(*oddities.data(b"[]")).serve("steady", "leaving").apply(*SPECIMENS.values()).settle()


def check_revocation(sim, why=None):
    sim.patch("Tenant", "leaving", spec={"suspend": True}).step()
    assert sim.salt("leaving") == 403, why
    assert isinstance(sim.settle().salt("steady"), str), why


def trials(sim, changes):
    before = dict(sim.objects)
    for why, *manifests in changes:
        sim.objects = dict(before)
        check_revocation(sim.apply(*manifests), why)


@pytest.mark.parametrize("kind", KINDS)
def test_a_valid_odd_value_in_any_field(sim, kind):
    rng, changes = random.Random(kind), []
    for path, schema in oddities.fields(kind).items():
        valid = [
            m for value in oddities.values(schema) if (m := oddities.with_value(SPECIMENS[kind], path, value))
        ]
        assert valid, f"add a value that {path} takes to tests/support/oddities.py"
        changes += [(path, m) for m in (valid if "jwks" in path else rng.sample(valid, min(len(valid), 2)))]
    sim.expects_errors = True
    trials(sim, changes)


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_that_only_another_releases_crds_admit(sim, kind):
    rng = random.Random(kind)
    odd = [*oddities.TEXTS, "nan%", -1, 1e308, None, [[]]]
    sim.expects_errors = True
    paths = [path for path in oddities.fields(kind) if path[0] == "spec"]
    trials(sim, ((path, oddities.with_any_value(SPECIMENS[kind], path, rng.choice(odd))) for path in paths))


def test_odd_content_in_a_secret_and_a_config_map(sim):
    contents = [*(text.encode() for text in oddities.TEXTS), b"\xff\xed\xa0\xbd", b"x" * 300_000]
    trials(sim, ((content[:50], *oddities.data(content)) for content in contents))


def fail(*_, **__):
    raise KeyError(key_of("steady"))


@pytest.mark.parametrize(
    ("module", "step", "broken"),
    [
        (serving, "wanted_record", CHAT),
        (workload, "services", CHAT),
        (drafts, "read_prefixes", CHAT),
        (adapters, "advance", CHAT),
        (adapters, "bundle_entry", ("Adapter", "chat")),
        (pins, "resolve_model", ("Model", "chat")),
        (credentials._Reader, "_inline", ("Tenant", "chat")),
        (access_status, "_policy_status", ("SharingPolicy", "chat")),
    ],
)
def test_a_bug_in_one_step_stays_in_its_object(sim, monkeypatch, module, step, broken):
    template, resolved = sim.template(), sim.status("Model", "chat")["resolved"]
    with monkeypatch.context() as patch:
        patch.setattr(module, step, fail)
        sim.expects_errors = True
        check_revocation(sim)
    status = sim.status(*broken, "Stalled")
    assert status["reason"] == "InternalError" and key_of("steady") not in status["message"]
    assert sim.status("Tenant", "leaving")["reason"] == "Suspended"
    assert (sim.template(), sim.status("Model", "chat")["resolved"]) == (template, resolved)
    assert sim.settle().status(*broken, "Stalled")["reason"] != "InternalError"


def test_a_cache_namespace_that_cannot_be_read_serves_on_but_grants_nothing_that_was_taken_back(sim):
    sim.apply(
        resource("Adapter", "gone", modelRef={"name": "chat"}, source={"uri": "hf://org/lora"})
    ).settle()
    before, template = sim.bundles().bundle, sim.template()
    assert before.public_prefixes and len(before.adapters) == 2 and "steady" in before.adapters[0].tenants
    sim.patch(*CHAT, spec={"replicas": "many"}).delete("Adapter", "gone")
    check_revocation(sim.patch("Tenant", "steady", metadata={"labels": {"a": "b"}}))
    after = sim.bundles().bundle
    assert [(a.name, a.tenants) for a in after.adapters] == [("chat", ("chat", "leaving"))]
    assert not after.public_prefixes and len(after.gateways) == 1 and sim.template() == template
    assert "spec.replicas" in sim.status(*CHAT, "Stalled")["message"]


def test_each_fault_is_named_where_it_lies(sim):
    oidc = {"issuer": "https://a.invalid", "audience": "a"}
    sim.sources["https://a.invalid"] = {"keys": [{"kty": "RSA", "kid": "\ud83d"}]}
    sim.sources["https://b.invalid"] = {"keys": [{"kty": "RSA", "kid": "x" * 70_000}]}
    sim.apply(
        resource("Tenant", "inline", oidc=[oidc | {"jwks": oddities.TEXTS[1]}]),
        resource("Tenant", "fetched", oidc=[oidc]),
        resource("Tenant", "large", oidc=[oidc | {"issuer": "https://b.invalid"}]),
        config_map("odd", system="text", template="text", tools='[{"maximum": Infinity}]'),
    )
    check_revocation(sim)
    for name, cause in {"inline": "surrogate", "fetched": "surrogate", "large": "64 KiB"}.items():
        assert cause in sim.status("Tenant", name, "Stalled")["message"]
    assert "Infinity" in sim.status(*CHAT, "PublicPrefixUnavailable")["message"]


def test_adapters_with_large_secrets_take_no_room_from_tenants_or_other_adapters(sim):
    source = {"uri": "hf://org/lora", "secretRef": {"name": "large"}}
    large = [resource("Adapter", f"large-{n}", modelRef={"name": "chat"}, source=source) for n in range(8)]
    check_revocation(sim.apply(secret("large", token=secrets.token_urlsafe(150_000)), *large))
    assert sum(map(len, sim.bundles().pack().values())) < 2**20
    reasons = [sim.status("Adapter", name)["reason"] for name in ("chat", "large-0", "large-7")]
    assert reasons == ["Serving", "Serving", "TooLarge"]
