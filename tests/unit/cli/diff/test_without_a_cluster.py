import copy
import json

import pytest

from kvscope.sandbox.resources import policy, resource, secret, tenant
from tests.support.cli import as_stream, kvscope
from tests.support.cluster import merged

FILES = [
    resource("Model", "base", source={"uri": "hf://org/base@main", "secretRef": {"name": "hub"}}),
    resource("Adapter", "sql", modelRef={"name": "base"}, source={"uri": "hf://org/sql@main"}),
    resource("CacheNamespace", "chat", modelRef={"name": "base"}, replicas=2, engine={"maxLoras": 1}),
    policy("everyone", cache="chat", tenantSelector={}),
    policy("pair", cache="chat", tenants=["a", "b"], scope="Group", priority=1, rotateEvery="1h"),
    *tenant("a", key="a-key-0123456789abcdef"),
    *(resource("Tenant", name, apiKeys=[{"secretRef": {"name": f"{name}-keys"}}]) for name in "bc"),
]


def edited(**specs):
    files = copy.deepcopy(FILES)
    for found in files:
        if change := specs.get(found["metadata"]["name"]):
            found["spec"] = merged(found["spec"], change)
    return files


@pytest.fixture
def diff(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def run(files, *flags, against=FILES, code=1, text=False):
        if against:
            (tmp_path / "old.yaml").write_text(as_stream(*against))
            flags += ("--against", tmp_path / "old.yaml")
        output = () if text else ("-o", "json")
        result = kvscope("diff", "-f", "-", *flags, *output, stdin=as_stream(*files), code=code)
        if text:
            return result.output
        (found,) = json.loads(result.stdout)["namespaces"]
        return found | {"chat": found["cacheNamespaces"][0]}

    return run


def cold(found):
    return {name for entry in found["chat"]["cold"] for name in entry["tenants"]}


def test_the_same_files_change_nothing(diff):
    assert diff(FILES, code=0, text=True) == "Namespace default: no changes\n"
    found = diff(
        edited(chat={"replicas": 3}), "--fail-on=cold", "--fail-on=roll", "--fail-on=unknown", code=0
    )
    assert (found["chat"]["replicas"], found["problems"]) == ([2, 3], [])


def test_a_new_member_is_new_sharing_and_the_group_goes_cold(diff):
    found = diff(edited(pair={"tenants": ["a", "b", "c"]}), "--fail-on", "sharing")
    assert found["chat"]["newSharing"][0]["parties"] == [["c"], ["a", "b"]]
    assert (cold(found), found["chat"]["roll"], found["unknown"]) == (set("abc"), None, [])


def test_an_engine_setting_rolls_every_pod(diff):
    files = edited(chat={"engine": {"dtype": "float16"}})
    assert "to a new version, restarting 2 pods: engine.dtype changed" in diff(files, text=True)
    assert cold(diff(files)) == set("abc")


def test_a_field_an_object_or_a_key_that_goes(diff):
    files = [f for f in copy.deepcopy(FILES) if f["metadata"]["name"] not in ("c", "a-keys")]
    del files[4]["spec"]["rotateEvery"]
    found = diff([*files, secret("a-keys", other="another-0123456789abcdef")], "--prune")
    assert ["spec.rotateEvery"] in [change["fields"] for change in found["changes"]]
    assert found["chat"]["refused"] == ["c"]
    assert found["credentials"] == [
        "Tenant a gains the key a-keys/other",
        "Tenant a loses the key a-keys/backend",
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"base": {"source": {"uri": "hf://org/other@main"}}}, "chat would roll"),
        ({"base": {"chatTemplate": {"configMapKeyRef": {"name": "t", "key": "k"}}}}, "lack the ConfigMap t"),
        ({"chat": {"rollout": {"pinnedVersion": 7}}}, "the pin of chat changes"),
    ],
)
def test_what_files_cannot_show_fails_a_gate(diff, change, cause):
    assert cause in str(diff(edited(**change), "--fail-on", "roll")["unknown"])


def test_a_pin_holds_an_edit_back(diff):
    pinned = {"rollout": {"pinnedVersion": 4}}
    files = edited(chat=pinned | {"engine": {"dtype": "float16"}})
    text = diff(files, "--fail-on", "roll", against=edited(chat=pinned), code=0, text=True)
    assert "Pinned   still to version 4" in text


def test_offline_without_a_cluster_takes_everything_as_new_and_passes_no_gate(diff):
    assert "there is no kubeconfig" in diff(FILES, against=None, code=2, text=True)
    found = diff(FILES, "--offline", "--fail-on", "cold", against=None)
    assert {change["action"] for change in found["changes"]} == {"create"}
    assert (found["chat"]["admitted"], found["problems"]) == (list("abc"), [])
    assert found["chat"]["newSharing"][0]["parties"] == [["a"], ["b"]]
    assert "everything is taken as new" in found["unknown"][0]["message"]


def test_groups_are_counted_and_a_roll_restarts_all_of_their_pods(diff):
    engine = {"nodes": 2, "pipelineParallelSize": 2}
    grouped = edited(chat={"engine": engine})
    assert "2 → 2 groups of 2" in diff(grouped, text=True)
    found = diff(edited(chat={"engine": engine | {"dtype": "float16"}}), against=grouped)["chat"]
    assert (found["nodes"], found["roll"]["podsRestarted"]) == ([2, 2], 4)


def test_it_says_what_becomes_of_the_router_and_its_conversations(diff):
    def routed(**spec):
        return edited(chat=merged({"routing": {"affinity": "Conversation"}, "replicas": 2}, spec))

    found = diff(routed())["chat"]
    assert found["other"] == ["the router is turned on: conversations are kept on one pod"]
    assert (found["roll"], found["cold"]) == (None, [])
    assert "router is turned off" in diff(FILES, against=routed(), text=True)
    assert "about 33% of conversations move" in diff(routed(replicas=3), against=routed(), text=True)
    assert "pods are replaced" in diff(routed(routing={"image": "haproxy:3.2"}), against=routed(), text=True)
    assert "200 replicas at most" in diff(routed(replicas=201))["problems"][0]
