"""A Model that drafts is pinned, rolled and reported like the one that is served."""

import json

import pytest

from kvscope.api import names
from kvscope.sandbox.resources import resource
from kvscope_runtime.contract import features
from kvscope_runtime.contract.files import content_digest

DRAFT = {"config.json": "draft", "model.safetensors": "draft"}
EAGLE = {"method": "eagle3", "modelRef": {"name": "draft"}, "numTokens": 3}


@pytest.fixture
def drafting(sim):
    sim.reports = {"features": features.ALL}
    sim.sources["hf://org/draft"] = dict(DRAFT)
    sim.apply(resource("Model", "draft", source={"uri": "hf://org/draft"}))
    return sim.serve("a", engine={"speculative": EAGLE})


def status(sim, condition="Ready"):
    return sim.settle().status("CacheNamespace", "chat", condition)


def args(sim):
    return sim.template()["spec"]["containers"][0]["args"]


def push(sim):
    sim.sources["hf://org/draft"]["model.safetensors"] = "retrained"


def test_the_draft_is_fetched_and_is_in_the_identity(drafting):
    pin, bundles = drafting.status("Model", "draft")["resolved"], drafting.bundles()
    version = bundles.bundle.version
    assert version.identity["draft"] == content_digest(version.draft) == pin["digest"]
    assert [download.artifact.digest for download in bundles.fetch.downloads][1:] == [pin["digest"]]
    assert {"--spec-method=eagle3", "--spec-tokens=3", "--needs-kvscope-feature=draftModels"} < {
        *args(drafting)
    }
    assert (status(drafting)["reason"], status(drafting)["draftRevision"]) == ("Serving", pin["revision"])


def test_a_new_revision_rolls_and_is_named(drafting):
    before, salt = status(drafting), drafting.salt("a")
    push(drafting)
    after = status(drafting)
    assert after["version"] == 2 and drafting.salt("a") != salt
    moved = f"draft {before['draftRevision']} to {after['draftRevision']}"
    assert after["lastRoll"]["cause"] == f"draft changed ({moved})"


@pytest.mark.parametrize(("field", "value"), [("method", "eagle"), ("numTokens", 2)])
def test_a_setting_rolls_and_is_named(drafting, field, value):
    drafting.patch("CacheNamespace", "chat", spec={"engine": {"speculative": {field: value}}})
    assert status(drafting)["lastRoll"]["cause"] == f"engine.speculative.{field} changed"


def test_a_new_revision_waits_for_approval_and_an_old_one_can_be_pinned(drafting):
    first = status(drafting.patch("CacheNamespace", "chat", spec={"rollout": {"approval": "Manual"}}))
    push(drafting)
    held = status(drafting)
    assert (held["reason"], held["version"]) == ("AwaitingApproval", 1)
    assert "draft changed" in held["pending"]["changes"][0]
    drafting.patch(
        "CacheNamespace", "chat", metadata={"annotations": {names.APPROVE: held["pending"]["digest"]}}
    )
    assert status(drafting)["version"] == 2
    drafting.patch("CacheNamespace", "chat", spec={"rollout": {"approval": "Automatic", "pinnedVersion": 1}})
    assert status(drafting)["identity"] == first["identity"]
    assert (
        content_digest(drafting.bundles().bundle.version.draft)
        == drafting.bundles().bundle.version.identity["draft"]
    )


def test_a_suspended_draft_stays_and_a_source_that_is_down_is_a_warning(drafting):
    drafting.patch("Model", "draft", spec={"suspend": True}).settle()
    push(drafting)
    assert (status(drafting)["version"], status(drafting)["reason"]) == (1, "Serving")
    del drafting.sources["hf://org/draft"]
    drafting.patch("Model", "draft", spec={"suspend": False})
    assert status(drafting, "SourceStale")["message"].startswith("Model draft: ")
    assert status(drafting)["reason"] == "Serving"


def test_without_its_draft_the_version_serves_on_and_still_revokes(drafting):
    template = drafting.template()
    found = status(drafting.delete("Model", "draft").delete("Tenant", "a"))
    assert found["reason"] == "ModelNotFound" and "spec.engine.speculative.modelRef" in found["message"]
    assert (drafting.template(), drafting.salt("a"), len(drafting.bundles().fetch.downloads)) == (
        template,
        401,
        2,
    )


def test_the_same_draft_elsewhere_restarts_nothing_unless_a_claim_must_be_mounted(drafting):
    template = drafting.template()
    drafting.sources |= {"hf://org/moved": {f"eagle3/{path}": text for path, text in DRAFT.items()}}
    drafting.patch("Model", "draft", spec={"source": {"uri": "hf://org/moved", "subPath": "eagle3"}}).settle()
    artifact = drafting.bundles().fetch.downloads[1].artifact
    assert (drafting.template(), artifact.uri.partition("@")[0], artifact.sub_path) == (
        template,
        "hf://org/moved",
        "eagle3",
    )
    drafting.sources["pvc://drafts/a"] = DRAFT
    drafting.apply(resource("Model", "draft", source={"uri": "pvc://drafts/a"})).settle()
    assert drafting.events[-1] == "Restarting: version 1: storage.sourceClaims changed"


def test_a_runtime_without_drafts_or_folders_is_reported(drafting):
    drafting.sources["hf://org/loras"] = {"sql/adapter_model.safetensors": "lora"}
    source = {"uri": "hf://org/loras", "subPath": "sql"}
    drafting.patch("CacheNamespace", "chat", spec={"engine": {"maxLoras": 1}})
    drafting.apply(resource("Adapter", "sql", modelRef={"name": "base"}, source=source))
    for feature in (features.DRAFT_MODELS, features.SUB_PATHS):
        drafting.reports = {"features": [each for each in features.ALL if each != feature]}
        found = status(drafting)
        assert found["reason"] == "RuntimeTooOld" and feature in found["message"]


def test_eagle_without_a_model_needs_its_folder_among_the_targets_files(sim):
    sim.sources["hf://org/base"] |= {f"eagle3/{path}": text for path, text in DRAFT.items()}
    found = status(sim.serve(engine={"speculative": {"method": "eagle3", "numTokens": 3}}))
    assert found["reason"] == "InvalidSpec" and "no folder 'eagle3'" in found["message"]
    assert (
        status(sim.patch("Model", "base", spec={"source": {"include": ["eagle3/"]}}))["reason"] == "Serving"
    )
    assert "--needs-kvscope-feature=includedFiles" in args(sim)


def test_speculation_by_flags_alone_keeps_its_identity_and_needs_nothing_new(sim):
    config = '{"method": "ngram", "num_speculative_tokens": 3}'
    inputs = sim.serve(engine={"args": ["--speculative-config", config]}).bundles().bundle.version.identity
    assert {name: value for name, value in inputs.items() if "spec" in name or "draft" in name} == {
        "engine.args.speculative-config": json.dumps([["--speculative-config", config]])
    }
    assert not [arg for arg in args(sim) if "needs" in arg]


def test_a_pinned_file_that_a_flag_names_needs_a_runtime_that_finds_it(sim):
    sim.serve(engine={"args": ["--tool-parser-plugin=/opt/parser.py"]})
    assert "--needs-kvscope-feature=namedFiles" not in args(sim)
    sim.patch(
        "CacheNamespace", "chat", spec={"engine": {"args": ["--tool-parser-plugin=./modeling.py"]}}
    ).settle()
    assert "--needs-kvscope-feature=namedFiles" in args(sim)
