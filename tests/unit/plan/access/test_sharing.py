"""Scopes, ties, credentials in doubt, and the limit on credentials."""

import json
import secrets

import pytest

from kvscope.plan import bundles
from kvscope.plan.access import sharing
from kvscope.plan.access.roster import MAX_CREDENTIALS
from kvscope.sandbox.resources import policy, resource, secret, tenant
from kvscope_runtime.gate.access.policy import Policy
from tests.support.callers import salt_of
from tests.support.simulation import config_map
from tests.support.stage import key_of

KEYS = {"keys": [{"kty": "EC", "crv": "P-256", "x": "x", "y": "y"}]}


def group(name, *tenants, scope="Group", priority=1):
    return policy(name, cache="chat", tenants=tenants, scope=scope, priority=priority)


@pytest.mark.parametrize(
    ("other", "applies"),
    [("Group", "Tenant"), ("Tenant", "Tenant"), ("Principal", "Principal"), ("None", "None")],
)
def test_on_a_tie_the_narrowest_scope_applies_and_both_policies_say_so(sim, other, applies):
    sim.serve("a", "b", "c").apply(group("one", "a", "b", "c"), group("two", "c", scope=other)).settle()
    assert sim.salt("a") == sim.salt("b") != sim.salt("c")
    assert sim.bundles().bundle.scopes["tenant/c"].kind == applies
    for name in ("one", "two"):
        status = sim.status("SharingPolicy", name, "Conflict")
        assert status["conflicts"] == [{"tenant": "c", "policies": ["one", "two"], "scope": applies}]
        assert status["reason"] == "PriorityTie"


def test_a_member_who_returns_does_not_bring_the_old_salt_back(sim):
    seen = []
    for members in (["a", "b"], ["a"], ["a", "b"]):
        seen.append(sim.serve("a", "b").apply(group("g", *members)).settle().salt("a"))
    assert len(set(seen)) == 3
    assert sim.salt("b") == seen[-1]


def test_replacing_a_key_keeps_the_cache(sim):
    salt = sim.serve("a").apply(group("own", "a", scope="Principal")).settle().salt("a")
    sim.apply(secret("a-keys", backend=key_of("new"))).settle()
    assert (sim.salt("a"), sim.salt("new")) == (401, salt)


def test_equal_entry_names_in_two_secrets_are_two_principals(sim):
    sim.serve("a").apply(group("own", "a", scope="Principal"), secret("more", backend=key_of("other")))
    sim.patch(
        "Tenant", "a", spec={"apiKeys": [{"secretRef": {"name": n}} for n in ("a-keys", "more")]}
    ).settle()
    assert len({sim.salt("a"), sim.salt("other"), 401}) == 3


@pytest.mark.parametrize("saved", ["{}\n", "{}\r\n", "\ufeff{}\r\n\r\n", "  {} "])
def test_a_key_is_the_same_however_it_was_saved(sim, saved):
    salt = sim.serve("a").salt("a")
    assert sim.apply(secret("a-keys", backend=saved.format(key_of("a")))).settle().salt("a") == salt
    assert sim.status("Tenant", "a")["reason"] == "Enforced"


@pytest.mark.parametrize("text", ["", "\n", "two\nlines", "Bearer key", "schlüssel"])
def test_an_entry_that_is_no_key_is_named_and_the_others_work(sim, text):
    sim.serve("a").apply(secret("a-keys", backend=key_of("a"), broken=text)).settle()
    assert "the entry 'broken' of Secret a-keys" in sim.status("Tenant", "a", "Stalled")["message"]
    assert list(sim.bundles().bundle.tenants["a"].keys.values()) == ["a-keys/backend"]


def test_a_short_key_works_with_a_warning(sim):
    sim.serve("a").apply(secret("a-keys", backend="abc")).settle()
    assert sim.status("Tenant", "a", "WeakKey")["reason"] == "TooShort"
    assert isinstance(salt_of(Policy(sim.bundles().bundle), "abc"), str)


def test_a_key_that_fits_two_tenants_is_refused_even_if_one_is_suspended(sim):
    sim.serve("a", "b").apply(*tenant("twin", key=key_of("a")))
    sim.patch("Tenant", "twin", spec={"suspend": True}).settle()
    assert sim.salt("a") == 401 and isinstance(sim.salt("b"), str)
    assert {sim.status("Tenant", name)["reason"] for name in ("a", "twin")} == {"CredentialConflict"}


def test_a_key_that_one_tenant_holds_twice_is_still_in_doubt_for_another(sim):
    sim.serve("a", "b").apply(secret("b-keys", one=key_of("a"), two=key_of("a"), own=key_of("b"))).settle()
    assert sim.salt("a") == 401 and isinstance(sim.salt("b"), str)


def test_a_gateway_speaks_for_the_tenants_that_it_selects(sim):
    gateway = {
        "apiKeys": [{"secretRef": {"name": "gateway"}}],
        "tenantHeader": "X-Tenant",
        "tenantSelector": {"matchExpressions": [{"key": "direct", "operator": "DoesNotExist"}]},
    }
    sim.apply(secret("gateway", key=key_of("gateway"))).serve("a", "b", "c", gateways=[gateway])
    sim.patch("Tenant", "a", spec={"externalIDs": ["team-7"]})
    sim.patch("Tenant", "b", metadata={"labels": {"direct": "yes"}}).settle()

    def through(name):
        return salt_of(Policy(sim.bundles().bundle), key_of("gateway"), [("x-tenant", name)])

    assert (through("team-7"), through("b"), through("c")) == (sim.salt("a"), 403, sim.salt("c"))
    sim.patch("Tenant", "c", spec={"externalIDs": ["team-7"]}).settle()
    assert through("team-7") == 403
    assert sim.status("Tenant", "a")["reason"] == "CredentialConflict"


def test_a_pod_knows_every_rival_of_its_tenants_even_where_it_cannot_know_every_outsider(sim, monkeypatch):
    def oidc(name, issuer, **claims):
        rule = {"issuer": f"https://{issuer}", "audience": "chat", "jwks": json.dumps(KEYS), "claims": claims}
        return resource("Tenant", name, oidc=[rule])

    sim.serve("a", "elsewhere").apply(
        oidc("admitted", "one", sub="x"),
        oidc("broad", "one", group="staff"),
        oidc("other-subject", "one", sub="y"),
        oidc("other-issuer", "two"),
        resource("Tenant", "namesake", externalIDs=["a"]),
        resource("CacheNamespace", "second", modelRef={"name": "base"}),
        policy("second", cache="second", tenantSelector={}),
        policy("everyone", cache="chat", tenants=["a", "admitted"]),
    )
    assert sim.settle().salt("elsewhere") == 403
    monkeypatch.setattr(sharing, "_OUTSIDERS_IN_ALL", 0)
    monkeypatch.setattr(sharing, "_FEWEST_OUTSIDERS", 1)
    assert sim.settle().bundles().bundle.tenants.keys() == {"a", "admitted", "broad", "namesake"}
    assert sim.salt("elsewhere") == 401 and isinstance(sim.salt("a"), str)


def test_in_a_large_namespace_a_suspension_touches_only_its_own_bundle(sim, monkeypatch):
    monkeypatch.setattr(sharing, "_OUTSIDERS_IN_ALL", 0)
    monkeypatch.setattr(sharing, "_FEWEST_OUTSIDERS", 1)
    sim.serve("a", "b", "c", "d").apply(
        resource("CacheNamespace", "second", modelRef={"name": "base"}),
        policy("second", cache="second", tenants=["c", "d"]),
        policy("everyone", cache="chat", tenants=["a", "b"]),
    )
    serial = sim.settle().bundles().bundle.serial
    assert sim.patch("Tenant", "c", spec={"suspend": True}).settle().bundles().bundle.serial == serial
    assert sim.patch("Tenant", "a", spec={"suspend": True}).settle().salt("a") == 403
    assert isinstance(sim.salt("b"), str)


def test_an_issuer_that_is_down_keeps_its_last_keys_and_a_new_one_has_none(sim):
    def oidc(name):
        return resource("Tenant", name, oidc=[{"issuer": f"https://{name}", "audience": "chat"}])

    sim.sources["https://old"] = KEYS
    sim.serve().apply(oidc("old")).settle()
    del sim.sources["https://old"]
    bundle = sim.apply(oidc("new")).settle().bundles().bundle
    assert list(bundle.key_sets.values()) == [KEYS]
    assert [len(bundle.tenants[name].tokens) for name in ("old", "new")] == [1, 0]
    assert sim.status("Tenant", "old", "KeysStale")["reason"] == sim.status("Tenant", "new")["reason"]


@pytest.mark.parametrize("jwks", ["{", "[]", '{"keys": []}', '{"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}'])
def test_inline_keys_must_be_a_public_key_set(sim, jwks):
    def oidc(name, text):
        return resource("Tenant", name, oidc=[{"issuer": "https://i", "audience": name, "jwks": text}])

    sim.serve().apply(oidc("bad", jwks), oidc("good", f"\ufeff{json.dumps(KEYS)}\r\n")).settle()
    assert [sim.status("Tenant", name)["reason"] for name in ("bad", "good")] == ["InvalidSpec", "Enforced"]
    assert list(sim.bundles().bundle.key_sets.values()) == [KEYS]


def test_a_public_prefix_that_cannot_be_read_is_left_out_and_reported(sim):
    sim.apply(config_map("texts", system="\ufeffOne\r\nTwo", tools='[{"z": 1, "a": 2}]'))
    refs = {key: {"name": "texts", "key": key} for key in ("system", "tools", "absent")}
    prefixes = [
        {"name": "good", "configMapKeyRef": refs["system"], "toolsConfigMapKeyRef": refs["tools"]},
        {"name": "bad", "configMapKeyRef": refs["absent"]},
    ]
    (prefix,) = sim.serve(publicPrefixes=prefixes).bundles().bundle.public_prefixes
    assert (prefix.system, list(prefix.tools[0])) == ("One\nTwo", ["z", "a"])
    assert "no entry 'absent'" in sim.status("CacheNamespace", "chat", "PublicPrefixUnavailable")["message"]
    sim.patch("ConfigMap", "texts", data={"tools": '[{"a": 2, "z": 1}]'}).settle()
    assert list(sim.bundles().bundle.public_prefixes[0].tools[0]) == ["a", "z"]


def test_past_the_limit_additions_are_refused_and_revocations_go_through(sim):
    keys = {f"user-{n}": secrets.token_hex(16) for n in range(MAX_CREDENTIALS - 2)}
    sim.serve("m", "n", "many").apply(secret("many-keys", **keys)).settle()
    sim.apply(*tenant("a-late", key=key_of("a-late"))).settle()
    assert sim.salt("a-late") == 401 and isinstance(sim.salt("n"), str)
    assert sim.status("Tenant", "a-late", "Stalled")["reason"] == "TooManyCredentials"
    assert "a-late" in sim.status("CacheNamespace", "chat", "CredentialLimit")["message"]

    sim.apply(secret("n-keys", backend=key_of("n-replaced"))).settle()
    assert sim.salt("n") == 401 and isinstance(sim.salt("n-replaced"), str)
    sim.patch("Tenant", "m", spec={"suspend": True}).settle()
    assert sim.salt("m") in (401, 403) and isinstance(sim.salt("a-late"), str)


def test_a_bundle_never_outgrows_its_secret(sim, monkeypatch):
    monkeypatch.setattr(bundles, "MAX_BYTES", 8000)
    sim.serve("old").apply(
        *(m for _ in range(80) for m in tenant(secrets.token_hex(30), key=secrets.token_hex()))
    )
    assert sum(map(len, sim.settle().bundles().pack().values())) <= 8000
    assert sim.status("CacheNamespace", "chat", "CredentialLimit")["reason"] == "TooManyCredentials"
    assert isinstance(sim.salt("old"), str)


def test_an_addition_that_overfills_the_bundle_takes_no_served_tenants_place(sim, monkeypatch):
    monkeypatch.setattr(bundles, "MAX_BYTES", 20_000)
    served = [f"t{n}" for n in range(30)]
    oidc = {"issuer": "https://i", "audience": "a", "jwks": json.dumps(KEYS)}
    sim.serve(*served).apply(
        resource("Tenant", "a", oidc=[oidc | {"claims": {"c": secrets.token_hex(20_000)}}])
    )
    assert sim.settle().status("Tenant", "a")["reason"] == "TooManyCredentials"
    assert sim.patch("Tenant", "t0", spec={"suspend": True}).settle().salt("t0") in (401, 403)
    assert all(isinstance(sim.salt(name), str) for name in served[1:])
