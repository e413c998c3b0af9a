"""A null in a selector is refused however it is sent, since dropping it would select more Tenants."""

import json

import pytest

from kvscope.api import names
from kvscope.api.admission import admission_policy
from kvscope.cli.files.validation import validate
from kvscope.sandbox.kubectl import KubectlError
from kvscope.sandbox.resources import policy, resource
from tests.support.waiting import eventually

ACME = {"matchLabels": {"org": "acme"}}
TIERED = {"key": "tier", "operator": "Exists"}
NULLS = [
    None,
    {"matchLabels": None},
    {"matchLabels": {"org": None}},
    {"matchLabels": {"a": '"}', "org": "acme", "tier": None}},
    {"matchExpressions": None, **ACME},
    {"matchExpressions": [None]},
    {"matchExpressions": [TIERED], "matchLabels": {"org": None}},
    {"matchExpressions": [TIERED, TIERED | {"values": None}]},
    {"matchExpressions": [{"key": "org", "operator": "NotIn", "values": ["a", None]}]},
]
GATEWAY = {"tenantHeader": "X-Tenant", "apiKeys": [{"secretRef": {"name": "keys"}}]}


def holders(name, selector):
    """One of each kind that has a selector."""
    model = {"modelRef": {"name": "m"}}
    return [
        policy(name, cache="c", tenants=["a"], tenantSelector=selector),
        resource("Adapter", name, **model, source={"uri": "hf://org/lora"}, tenantSelector=selector),
        resource("CacheNamespace", name, **model, gateways=[GATEWAY | {"tenantSelector": selector}]),
    ]


def selectors(kubectl, name):
    found = kubectl.get("kvscope", f"--field-selector=metadata.name={name}")["items"]
    return [item["spec"].get("gateways", [item["spec"]])[0]["tenantSelector"] for item in found]


def send(kubectl, manifests, *command):
    return kubectl(*command, "-f", "-", stdin="\n".join(map(json.dumps, manifests)))


@pytest.fixture(scope="module")
def kubectl(plane):
    plane.kubectl("create", "namespace", "selectors")
    kubectl = plane.kubectl.within("selectors")
    await_policy(kubectl, refuses=True)
    yield kubectl
    kubectl("delete", "kvscope", "--all")


def await_policy(kubectl, *, refuses):
    """The API server takes up a change of its admission policies within a second."""

    def check():
        try:
            return (
                send(kubectl, holders("probe", {"matchLabels": None}), "apply", "--dry-run=server")
                and not refuses
            )
        except KubectlError:
            return refuses

    eventually(check)


def test_validate_refuses_each_null(tmp_path):
    for selector in NULLS:
        (tmp_path / "all.yaml").write_text("\n---\n".join(map(json.dumps, holders("x", selector))))
        result = validate([tmp_path])
        assert not result.objects, selector
        assert all("tenantSelector" in problem.field for problem in result.problems)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("command", ["create or replace", "apply", "apply --server-side"])
def test_the_api_server_refuses_each_null(kubectl, command, exists):
    name = f"{command.split()[-1].strip('-')}-{exists}".lower()
    first, then = (["create"], ["replace"]) if " or " in command else (command.split(),) * 2
    if exists:
        send(kubectl, [m for n in range(len(NULLS)) for m in holders(f"{name}-{n}", ACME)], *first)
    before = kubectl.get("kvscope")
    with pytest.raises(KubectlError) as refusal:
        nulls = [m for n, selector in enumerate(NULLS) for m in holders(f"{name}-{n}", selector)]
        send(kubectl, nulls, *(then if exists else first))
    assert "give it a value, or leave it out" in str(refusal.value)
    assert kubectl.get("kvscope") == before


def test_a_merge_patch_cannot_null_the_last_label(kubectl):
    """Helm 3 upgrades so."""
    send(kubectl, holders("patched", ACME), "create")
    for manifest in holders("patched", {"matchLabels": {"org": None}}):
        with pytest.raises(KubectlError, match="null"):
            kubectl.patch(f"{manifest['kind']}/patched", {"spec": manifest["spec"]})
    assert selectors(kubectl, "patched") == [ACME] * 3


@pytest.mark.parametrize("server_side", [False, True])
def test_what_is_written_out_is_kept(kubectl, server_side):
    name = f"literal-{server_side}".lower()
    for selector in ({"matchLabels": {}}, ACME, {}, {"matchLabels": {"null": "null", "a": '":null'}}):
        kubectl.apply(*holders(name, selector), server_side=server_side)
        assert selectors(kubectl, name) == [selector] * 3


def test_a_null_elsewhere_in_the_largest_file_is_no_matter(kubectl):
    tool = {"properties": {"tenantSelector": {"default": None}}}
    cache = holders("large", {})[-1]
    cache["spec"] |= {"publicPrefixes": [{"name": "p", "system": "x" * 260_000, "tools": [tool]}]}
    cache["spec"]["storage"] = None
    assert "created" in kubectl.apply(cache)


def test_what_was_applied_with_a_null_before_can_still_be_rotated_and_mended(kubectl):
    send(kubectl, admission_policy(), "delete")
    try:
        await_policy(kubectl, refuses=False)
        kubectl.apply(*holders("old", {"matchLabels": {"org": None}}))
    finally:
        kubectl.apply(*admission_policy(), server_side=True)
    await_policy(kubectl, refuses=True)
    kubectl("annotate", "sharingpolicy/old", f"{names.ROTATE}=1")
    kubectl.patch("sharingpolicy/old", {"spec": {"priority": 1}})
    kubectl.apply(*holders("old", ACME))
    assert selectors(kubectl, "old") == [ACME] * 3
