import copy

import pytest

from kvscope.sandbox.resources import policy, resource, secret, tenant
from tests.support.cli import as_stream
from tests.support.cluster import merged
from tests.support.models import tiny_adapter, tiny_model
from tests.support.stage import key_of

READ = (
    "models,adapters,tenants,sharingpolicies,cachenamespaces,pods,configmaps,deployments,controllerrevisions"
)


def edited(stage, **specs):
    """The stage's files, with these objects' specs changed."""
    files = copy.deepcopy(stage.files)
    for found in files:
        if change := specs.get(found["metadata"]["name"]):
            found["spec"] = merged(found["spec"], change)
    return files


def diff(cli, files, *flags, code=1):
    (found,) = cli.json("diff", "-f", "-", *flags, stdin=as_stream(*files), code=code)["namespaces"]
    return found | {"chat": next(c for c in found["cacheNamespaces"] if c["name"] == "chat")}


def cold(found):
    return {name for entry in found["chat"]["cold"] for name in entry["tenants"]}


def test_the_files_that_were_applied_change_nothing_and_ask_no_source(stage, cli):
    stage.kubectl("annotate", "tenant/c", "kvscope.dev/rotate=by-hand")
    stage.status("tenant/c", "Enforced", lastHandledRotate="by-hand")
    asked = len(stage.hub.requests)
    result = cli("diff", "-f", "-", stdin=as_stream(*stage.files))
    assert result.stdout == f"Namespace {stage.namespace}: no changes\n"
    assert len(stage.hub.requests) == asked


def test_a_new_member_is_new_sharing_and_the_whole_group_goes_cold(stage, cli):
    files = edited(stage, pair={"tenants": ["a", "b", "c"]})
    found = diff(cli, files, "--fail-on", "sharing")
    assert found["changes"] == [
        {"action": "update", "kind": "SharingPolicy", "name": "pair", "fields": ["spec.tenants"]}
    ]
    assert found["chat"]["newSharing"] == [
        {"kind": "Tenants", "name": "group/pair", "parties": [["c"], ["a", "b"]]}
    ]
    assert (cold(found), found["chat"]["roll"]) == ({"a", "b", "c"}, None)
    text = cli("diff", "-f", "-", "--fail-on", "roll", stdin=as_stream(*files)).stdout
    assert "Shares   c with a, b, in group/pair" in text


def test_a_label_alone_can_widen_sharing(stage, cli):
    files = [
        *edited(stage),
        policy("org", cache="chat", tenantSelector={"matchLabels": {"org": "x"}}, scope="Group", priority=2),
    ]
    for found in files:
        if found["kind"] == "Tenant" and found["metadata"]["name"] in "cd":
            found["metadata"]["labels"] = {"org": "x"}
    assert diff(cli, files)["chat"]["newSharing"][0]["parties"] == [["c"], ["d"]]


def test_keys_budgets_and_replicas_keep_the_cache(stage, cli):
    files = edited(stage, chat={"replicas": 3}, pair={"budget": {"limit": "50%"}})
    files = [f for f in files if f["metadata"]["name"] != "c-keys"]
    files.append(secret("c-keys", backend="a-replacement-0123456789", batch="another-key-0123456789"))
    found = diff(cli, files, "--fail-on", "cold", "--fail-on", "roll", code=0)
    assert found["chat"]["replicas"] == [2, 3]
    assert found["chat"]["other"] == ["the budget of a, b goes from none to limit 50%"]
    assert found["credentials"] == [
        "Tenant c gains the key c-keys/batch",
        "Tenant c replaces the key c-keys/backend",
    ]
    assert "0123456789" not in str(found)


def test_a_source_is_judged_by_its_content(stage, cli):
    stage.hub.commit("org/same", tiny_model(1) | {"README.md": b"other words"})
    stage.hub.commit("org/other", tiny_model(2))
    same = diff(cli, edited(stage, base={"source": stage.source("same")}))
    assert (same["chat"]["roll"], cold(same), same["unknown"]) == (None, set(), [])
    other = diff(cli, edited(stage, base={"source": stage.source("other")}))
    assert other["chat"]["roll"]["cause"].startswith("weights changed")
    assert (other["chat"]["roll"]["podsRestarted"], cold(other)) == (2, set("abcd"))


def test_an_adapter_moves_without_a_restart(stage, cli):
    stage.hub.commit("org/retrained", tiny_adapter(2))
    chat = diff(cli, edited(stage, support={"source": stage.source("retrained")}))["chat"]
    assert chat["roll"] is None
    assert [(entry["adapter"], entry["tenants"]) for entry in chat["cold"]] == [("support", list("abcd"))]


def test_what_the_operator_would_report_is_shown(stage, cli):
    files = edited(stage, pair={"priority": 0}, support={"baseDigest": "sha256:" + "1" * 64})
    problems = "\n".join(diff(cli, [*files, *tenant("twin", key=key_of("d"))])["problems"])
    assert "SharingPolicy pair: ties with everyone" in problems
    assert "Adapter support: out of service" in problems
    assert "Tenant d, Tenant twin have an API key in common" in problems


def test_prune_takes_what_the_files_lack_as_deleted(stage, cli):
    files = [f for f in stage.files if f["metadata"]["name"] != "b"]
    assert diff(cli, files, code=0)["notInFiles"] == ["Tenant b"]
    found = diff(cli, files, "--prune")
    assert (found["chat"]["refused"], cold(found)) == (["b"], {"a"})


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ({"uri": "pvc://weights/v2", "endpoint": None}, [], "only a Job in the cluster can read it"),
        ({"uri": "hf://org/other@main"}, ["--offline"], "--offline was given"),
        ({"uri": "hf://org/other@main", "secretRef": {"name": "a-keys"}}, [], "a diff sends it nowhere new"),
    ],
)
def test_what_cannot_be_known_is_said_and_fails_a_gate(stage, cli, source, flags, cause):
    asked = len(stage.hub.requests)
    (unknown,) = diff(cli, edited(stage, base={"source": source}), "--fail-on", "roll", *flags)["unknown"]
    assert cause in unknown["message"]
    assert "chat would roll" in unknown["message"]
    assert len(stage.hub.requests) == asked
    assert not stage.kubectl.get("jobs")["items"]


def test_a_reader_without_secrets_learns_the_rest(stage, cli_as):
    reader = cli_as("reader", verbs="get,list", resources=READ)
    found = diff(reader, edited(stage, pair={"tenants": ["a", "d"]}, chat={"engine": {"blockSize": 64}}))
    assert found["chat"]["roll"]["cause"] == "engine.blockSize changed"
    assert found["chat"]["newSharing"][0]["parties"] == [["a"], ["d"]]
    assert found["problems"] == []
    assert "you may not list Secrets" in found["unknown"][0]["message"]


def test_an_encrypted_secret_is_not_known_but_hides_no_roll(stage, cli):
    sealed = secret("a-keys", backend="ENC[AES256_GCM,data:x]") | {"sops": {"version": "3"}}
    found = diff(cli, [sealed], "--fail-on", "roll", code=0)
    assert (found["credentials"], found["unknown"][0]["mayHide"]) == ([], [])


def test_a_public_prefix_is_new_sharing_even_where_the_model_is_not_known(stage, cli):
    change = {"modelRef": {"name": "new"}, "publicPrefixes": [{"name": "p", "system": "Hello"}]}
    files = [*edited(stage, chat=change), resource("Model", "new", source={"uri": "pvc://weights/new"})]
    found = diff(cli, files, "--fail-on", "sharing")
    assert ([each["name"] for each in found["chat"]["newSharing"]], found["problems"]) == (["p"], [])


def test_labelling_a_secret_does_not_get_it_sent(stage, cli):
    stage.kubectl("create", "secret", "generic", "unrelated", "--from-literal=token=private")
    source = stage.source("other") | {"secretRef": {"name": "unrelated"}}
    found = diff(cli, [*edited(stage, base={"source": source}), secret("unrelated")])
    assert "sends it nowhere new" in found["unknown"][0]["message"]


def test_invalid_files_are_an_error_and_not_a_difference(stage, cli):
    result = cli("diff", "-f", "-", stdin=as_stream(*edited(stage, pair={"scope": "All"})), code=2)
    assert "SharingPolicy pair: spec.scope" in result.stderr


@pytest.mark.parametrize(("labels", "cause"), [({"org": None}, "org: is null"), ({}, "matchLabels empty")])
def test_a_selector_that_the_api_server_would_refuse_is_an_error(stage, cli, labels, cause):
    files = edited(stage, pair={"tenantSelector": {"matchLabels": labels}})
    assert cause in cli("diff", "-f", "-", stdin=as_stream(*files), code=2).stderr


@pytest.mark.parametrize("server_side", [False, True])
def test_a_field_left_out_goes_only_if_an_apply_set_it(stage, cli, server_side):
    name = f"spare-{int(server_side)}"
    lean = policy(name, cache="chat", tenants=["d"], priority=-1)
    stage.kubectl.apply(merged(lean, {"spec": {"rotateEvery": "1h"}}), server_side=server_side)
    stage.kubectl.patch(f"sharingpolicy/{name}", {"spec": {"budget": {"limit": 64}}})
    assert diff(cli, [lean])["changes"][0]["fields"] == ["spec.rotateEvery"]
    stage.kubectl.apply(lean, server_side=server_side)
    spec = stage.kubectl.get(f"sharingpolicy/{name}")["spec"]
    assert ("rotateEvery" in spec, "budget" in spec) == (False, True)
    stage.kubectl("delete", f"sharingpolicy/{name}")


def test_the_operator_does_what_the_diff_foretold(stage, cli):
    salts = {name: stage.salt(name) for name in "abcd"}
    files = edited(stage, pair={"tenants": ["a", "c"]})
    foretold = cold(diff(cli, files))
    stage.kubectl.apply(*files)
    stage.status("sharingpolicy/pair", "Enforced")
    assert {name for name in salts if stage.salt(name) != salts[name]} == foretold == set("abc")

    files = edited(stage, pair={"tenants": ["a", "c"]}, chat={"engine": {"dtype": "float16"}})
    roll, pods = diff(cli, files)["chat"]["roll"], {pod.name for pod in stage.pods()}
    stage.kubectl.apply(*files)
    status = stage.status("cachenamespace/chat", "Serving", version=roll["version"], replicas=2)
    assert status["lastRoll"]["cause"] == roll["cause"]
    assert len({pod.name for pod in stage.pods()} - pods) == roll["podsRestarted"] == 2
    diff(cli, files, code=0)


def test_a_draft_in_a_folder_rolls_the_version_and_a_needed_file_is_a_problem(stage, cli):
    stage.hub.commit("org/drafts", {f"small/{name}": data for name, data in tiny_model(2).items()})
    draft = resource("Model", "draft", source=stage.source("drafts") | {"subPath": "small"})
    speculative = {"method": "draft_model", "modelRef": {"name": "draft"}, "numTokens": 3}
    files = [*edited(stage, chat={"engine": {"speculative": speculative}}), draft]
    found = diff(cli, files)
    assert {"draft", "engine.speculative.method"} <= set(found["chat"]["roll"]["cause"].split(", "))
    assert found["problems"] == []
    stage.hub.commit("org/drafts", {"small/mask_embedding.pt": b"pickle"})
    assert "Model draft: the model needs 'mask_embedding.pt'" in diff(cli, files)["problems"][0]


def test_more_ranks_are_a_new_version_in_which_budgets_apply_in_each_pool(stage, cli):
    found = diff(cli, edited(stage, chat={"engine": {"dataParallelSize": 2}}))["chat"]
    assert "engine.dataParallelSize" in found["roll"]["cause"]
    assert any("ranks go from 1 to 2" in line for line in found["other"])
