"""Each way to take access or state away, up to the pod's confirmation."""

import json

import pytest

from kvscope.sandbox.resources import policy, resource, secret, tenant
from tests.support.callers import salt_of
from tests.support.operator import NAMESPACE
from tests.support.stage import key_of
from tests.support.waiting import eventually

CHAT = "cachenamespace/chat"


def test_suspension_deletion_and_a_removed_key_each_refuse_that_caller_alone(stage):
    stage.serve("suspended", "deleted", "keyless", "unlabelled", "other")
    other = stage.salt("other")

    stage.kubectl.patch("tenant/suspended", {"spec": {"suspend": True}})
    assert stage.status("tenant/suspended", "Suspended")["enforced"]["at"]
    assert stage.salt("suspended") == 403
    stage.kubectl("delete", "tenant/deleted", "secret/keyless-keys")
    stage.kubectl("label", "secret/unlabelled-keys", "kvscope.dev/watch-")
    stage.refuses("deleted", "keyless", "unlabelled", status=401)
    assert (
        "kubectl label secret unlabelled-keys"
        in stage.status("tenant/unlabelled", "SecretMissing")["message"]
    )
    assert stage.salt("other") == other


def test_a_changed_label_leaves_the_group_and_neither_side_keeps_its_state(stage):
    stage.serve("a", "b")
    stage.kubectl("label", "tenants", "--all", "org=acme")
    selector = {"matchLabels": {"org": "acme"}}
    stage.kubectl.apply(policy("acme", cache="chat", tenantSelector=selector, scope="Group", priority=1))
    epoch = stage.status("sharingpolicy/acme", "Enforced", members=2)["epoch"]
    shared = stage.salt("a")
    assert stage.salt("b") == shared

    stage.kubectl("label", "tenant/b", "org-")
    assert stage.status("sharingpolicy/acme", "Enforced", members=1)["epoch"] != epoch
    assert len({shared, stage.salt("a"), stage.salt("b"), 401, 403}) == 5


@pytest.mark.parametrize(
    ("reference", "cold"), [("tenant/a", {"a"}), ("sharingpolicy/everyone", {"a", "b"}), (CHAT, {"a", "b"})]
)
def test_a_rotate_request_is_enforced_by_the_time_it_is_echoed_as_ready(stage, reference, cold):
    stage.serve("a", "b")
    before = {name: stage.salt(name) for name in "ab"}
    stage.annotate(reference, "rotate", "now")
    stage.status(reference, "Serving" if reference == CHAT else "Enforced", lastHandledRotate="now")
    assert {name for name in "ab" if stage.salt(name) != before[name]} == cold
    assert all(isinstance(stage.salt(name), str) for name in "ab")


def test_a_replaced_or_lost_root_key_rotates_every_scope_and_restarts_nothing(stage):
    stage.serve("a")
    system, seen, pod = stage.kubectl.within(NAMESPACE), {stage.salt("a")}, stage.pods()[0].name
    for change in (
        lambda: system.patch("secret/kvscope-root-key", {"stringData": {"key": "k" * 40 + "\n"}}),
        lambda: system("delete", "secret/kvscope-root-key"),
    ):
        change()
        seen.add(eventually(lambda: (salt := stage.salt("a")) not in seen and salt))
        stage.status(CHAT, "Serving", version=1)
    assert all(isinstance(salt, str) for salt in seen)
    assert stage.pods()[0].name == pod


def test_a_pod_that_does_not_confirm_leaves_the_service_until_it_does(stage):
    stage.serve("a", replicas=2, runtime={"confirmTimeout": "3s"})
    deaf, hearing = stage.pods()
    deaf.deaf = True

    def in_service():
        labels = stage.kubectl.get("service/chat")["spec"]["selector"]
        pods = stage.kubectl.get("pods", "-l", ",".join(f"{k}={v}" for k, v in labels.items()))
        return {pod["metadata"]["name"] for pod in pods["items"]}

    stage.kubectl.patch("tenant/a", {"spec": {"suspend": True}})
    assert deaf.name in stage.status("tenant/a", "PolicyNotEnforced", enforced=None)["message"]
    stage.status(CHAT, "PolicyNotEnforced", readyReplicas=2, enforcingReplicas=1)
    eventually(lambda: in_service() == {hearing.name} and stage.events("PodFenced"))

    deaf.deaf = False
    stage.status("tenant/a", "Suspended")
    eventually(lambda: in_service() == {deaf.name, hearing.name})


def test_a_tenant_made_again_under_its_old_name_starts_cold(stage):
    old = stage.serve("a").salt("a")
    stage.kubectl("replace", "--force", "-f", "-", stdin=json.dumps(tenant("a", key=key_of("a"))[1]))
    stage.status("tenant/a", "Enforced")
    assert stage.salt("a") not in (old, 401, 403)


def test_a_service_account_token_from_this_cluster_is_accepted_for_its_audience_alone(stage):
    stage.serve()
    for name in ("shop", "other"):
        stage.kubectl("create", "serviceaccount", name)
    stage.kubectl.apply(resource("Tenant", "shop", serviceAccounts=[{"name": "shop"}]))
    stage.status("tenant/shop", "Enforced", principals=1)

    def answer(*arguments):
        return salt_of(stage.pods()[0].policy, stage.kubectl("create", "token", *arguments).strip())

    assert isinstance(answer("shop", "--audience=kvscope"), str)
    assert (answer("shop"), answer("other", "--audience=kvscope")) == (401, 401)


def test_no_key_or_salt_appears_in_a_status_an_event_or_the_log(stage, operator):
    stage.serve("a", "b")
    stage.kubectl.apply(secret("b-keys", backend=key_of("a"), broken="two words"))
    stage.status("tenant/a", "CredentialConflict")
    stage.refuses("a", status=401)
    bundle = stage.pods()[0].bundle
    hidden = [key_of("a"), "two words", bundle.control_token, *(s.secret for s in bundle.scopes.values())]
    shown = stage.kubectl("get", "kvscope,events,deployments,controllerrevisions,pods", "-o=json")
    assert [text for text in hidden if text in shown + operator.log.read_text()] == []
