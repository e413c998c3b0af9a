import base64
import json

import pytest
import yaml

from kvscope.sandbox.resources import policy, resource, secret, tenant
from kvscope_runtime.contract.features import FIRST_RELEASE
from tests.support.callers import salt_of
from tests.support.cli import Plugin, kvscope
from tests.support.models import tiny_adapter, tiny_model
from tests.support.stage import key_of


def salts(stage):
    """On every pod, as they are at this moment."""
    return {name: {salt_of(pod.policy, key_of(name)) for pod in stage.pods()} for name in "abcd"}


def accepts(stage, key):
    return {isinstance(salt_of(pod.policy, key), str) for pod in stage.pods()}


def test_status_shows_the_tree(stage, cli):
    text = cli("status").stdout
    assert text.startswith("✓ CacheNamespace chat  2/2 pods Ready  2,048 tokens of cache each")
    for expected in ("Model base", "Adapter support", "one shared cache: a, b", "for each tenant: c, d"):
        assert expected in text
    (cache,) = cli.json("status", "chat")["cacheNamespaces"]
    assert {(pod["name"], pod["version"]) for pod in cache["pods"]} == {(pod.name, 1) for pod in stage.pods()}
    assert f"CacheNamespace {stage.namespace}/chat" in cli("status", "chat", "-A").stdout


def test_status_puts_what_is_wrong_first(stage, cli):
    stage.kubectl.apply(
        resource("Tenant", "lost", apiKeys=[{"secretRef": {"name": "gone"}}]),
        policy("stray", cache="nowhere", tenants=["a"]),
    )
    stage.status("tenant/lost", "SecretMissing")
    stage.status("sharingpolicy/stray", "CacheNamespaceNotFound")
    lines = cli("status", code=1).stdout.splitlines()
    stage.kubectl("delete", "tenant/lost", "sharingpolicy/stray")
    assert lines[0] == "✗ Tenant lost: SecretMissing"
    assert "kubectl label secret gone" in lines[1]
    assert lines[2] == "… SharingPolicy stray: CacheNamespaceNotFound"
    assert lines[-2:] == ["Not used by any CacheNamespace", "└─ SharingPolicy stray"]


def test_the_context_gives_the_namespace_and_the_first_file_the_context(stage, plane, tmp_path, monkeypatch):
    config = json.loads(plane.kubeconfig.read_text())
    own = {"name": "own", "context": config["contexts"][0]["context"] | {"namespace": stage.namespace}}
    (tmp_path / "first").write_text(json.dumps({"contexts": [own], "current-context": "own"}))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'first'}:{plane.kubeconfig}")
    assert "CacheNamespace chat" in kvscope("history").stdout
    assert "namespace default has no" in kvscope("--context=sandbox", "history", code=2).stderr
    assert "one of: own, sandbox" in kvscope("history", "--context", "typo", code=2).stderr


def test_refusals_are_one_line(stage, cli, cli_as, plane, tmp_path):
    stranger = plane.write_kubeconfig(tmp_path / "stranger", token="unknown")
    for result, expected in [
        (cli("status", "chta", code=2), "has no CacheNamespace chta; it has chat"),
        (cli("rotate", "model/base", code=2), "must be one of tenant, sharingpolicy, cachenamespace"),
        (cli("rotate", "tenant/../../secrets", code=2), "cannot be the name of a Tenant"),
        (cli_as("viewer", verbs="list", resources="pods")("status", code=2), "ask for that permission"),
        (kvscope("status", "--kubeconfig", stranger, code=2), "does not accept your credentials"),
    ]:
        assert expected in result.stderr
        assert (result.stdout, result.stderr.count("\n")) == ("", 1)


@pytest.mark.parametrize(
    ("words", "cold"),
    [(["tenant/a"], "ab"), (["kvsp", "everyone"], "cd"), (["chat"], "abcd")],
)
def test_rotate_returns_once_every_pod_has_the_new_salt(stage, cli, words, cold):
    before = salts(stage)
    assert f"retired the cache of {', '.join(cold)}\n" in cli("rotate", *words).stdout
    after = salts(stage)
    assert all(len(on_pods) == 1 for on_pods in after.values())
    assert {name for name in before if before[name] != after[name]} == set(cold)


def test_rotate_does_not_claim_what_a_pod_has_not_confirmed(stage, cli):
    pod = stage.pods()[0]
    pod.deaf = True
    try:
        assert "the request stands" in cli("rotate", "c", "--timeout", "1s", code=1).stderr
    finally:
        pod.deaf = False
    stage.status("tenant/c", "Enforced")


def test_offboarding_gives_a_receipt_that_says_where_the_state_is_erased_and_where_not(stage, cli):
    stage.kubectl.apply(*tenant("leaver", key=key_of("leaver")))
    stage.status("tenant/leaver", "Enforced")
    old, *_ = pods = sorted(stage.pods(), key=lambda pod: pod.name)
    try:
        old.report = {"features": FIRST_RELEASE, "erased": None}
        partial = cli.json("rotate", "leaver", "--wait")
        old.report = {"erased": 1}
        stage.kubectl("patch", "tenant", "leaver", "--type=merge", "-p", '{"spec": {"suspend": true}}')
        stage.status("tenant/leaver", "Suspended")
        assert f"not yet erased on {old.name}" in cli("rotate", "leaver", "--timeout", "2s", code=1).stderr
    finally:
        old.report = {}
    assert (partial["confirmed"], partial["erased"], partial["erasedAt"]) == (True, False, None)
    assert list(partial["notErasedOn"]) == [old.name]
    assert f"NOT erased on {old.name} (its runtime is too old" in partial["message"]

    receipt = cli.json("rotate", "leaver", "--wait")
    stage.kubectl("delete", "tenant", "leaver")
    assert list(receipt)[:5] == ["kind", "name", "request", "confirmed", "message"]
    assert (receipt["erased"], receipt["retired"]["tenants"]) == (True, ["leaver"])
    assert (receipt["erasedOn"], receipt["notErasedOn"]) == ([pod.name for pod in pods], {})
    assert receipt["requestedAt"] <= receipt["erasedAt"]


def test_a_new_key_works_when_the_command_returns_and_is_shown_once(stage, cli, operator):
    result = cli("key", "create", "c", "--name", "batch")
    key = result.stdout.strip()
    assert accepts(stage, key) == accepts(stage, key_of("c")) == {True}
    assert key not in result.stderr + operator.log.read_text()

    assert "has a key named batch" in cli("key", "create", "c", "--name", "batch", code=2).stderr
    before = salts(stage)
    replacement = cli.json("key", "create", "c", "--name", "batch", "--replace")["key"]
    assert (accepts(stage, key), accepts(stage, replacement)) == ({False}, {True})
    assert salts(stage) == before


def test_a_first_key_brings_its_secret(stage, cli):
    stage.kubectl.apply(resource("Tenant", "fresh"))
    result = cli("key", "create", "fresh")
    assert accepts(stage, result.stdout.strip()) == {True}
    assert "apiKeys: [{secretRef: {name: fresh-keys}}]" in result.stderr


def test_a_key_goes_into_no_secret_that_is_anothers(stage, cli):
    stage.kubectl.apply(secret("database", password="not-meant-as-an-api-key"))
    assert "is used by Tenant a" in cli("key", "create", "d", "--secret", "a-keys", code=2).stderr
    assert "would become keys" in cli("key", "create", "d", "--secret", "database", code=2).stderr


def test_a_tenant_under_gitops_gets_a_manifest_and_no_fight(stage, cli):
    tenant = resource("Tenant", "synced")
    tenant["metadata"]["labels"] = {"kustomize.toolkit.fluxcd.io/name": "apps"}
    stage.kubectl.apply(tenant)
    assert "managed by Flux" in cli("key", "create", "synced", code=2).stderr
    assert not stage.kubectl("get", "secret/synced-keys", "--ignore-not-found")

    manifest = yaml.safe_load(cli("key", "create", "synced", "--name", "web", "--manifest").stdout)
    stage.kubectl.apply(manifest, tenant | {"spec": {"apiKeys": [{"secretRef": {"name": "synced-web"}}]}})
    stage.status("tenant/synced", "Enforced", principals=1)
    assert accepts(
        stage, base64.b64decode(stage.kubectl.get("secret/synced-web")["data"]["web"]).decode()
    ) == {True}


def test_reconcile_approve_and_history_follow_a_moved_branch(stage, cli):
    assert "nothing waits" in cli("approve", code=1).stderr
    stage.kubectl.patch("cachenamespace/chat", {"spec": {"rollout": {"approval": "Manual"}}})
    stage.hub.commit("org/base", tiny_model(2))
    cli("reconcile", "model/base")
    reviewed = stage.status("cachenamespace/chat", "AwaitingApproval")["pending"]["digest"]
    assert "Run: kvscope approve chat" in cli("status", code=1).stdout
    assert "give --digest or --yes" in cli("approve", code=2).stderr

    commit = stage.hub.commit("org/support", tiny_adapter(2))
    assert commit[:12] in cli("reconcile", "support").stdout
    assert "nothing was approved" in cli("approve", "--digest", reviewed, code=1).stderr
    pending = stage.status("cachenamespace/chat", "AwaitingApproval", version=1)["pending"]
    assert "in force on 2 pods of version 2" in cli("approve", "--digest", pending["digest"]).stdout
    assert stage.kubectl.get("cachenamespace/chat")["status"]["lastHandledApprove"] == pending["digest"]
    assert stage.kubectl.get("adapter/support")["status"]["loadedPods"] == 2

    (history,) = cli.json("history", "chat")["cacheNamespaces"]
    assert [(roll["version"], roll["current"]) for roll in history["rolls"]] == [(1, False), (2, True)]
    assert "weights changed" in cli("history").stdout.splitlines()[-1]


def test_reconcile_fails_with_the_sources_own_words(stage):
    stage.kubectl.apply(resource("Model", "absent", source=stage.source("absent")))
    assert "Model absent is not Ready" in Plugin(stage.kubectl)("reconcile", "absent", code=1).stderr
