"""What any release stored must open in this one, and what this one writes must open in its pods."""

import json

import jsonschema
import pytest

from kvscope.plan.core.world import Defaults
from tests.support.simulation import Simulation
from tests.unit.formats.record import FIXTURES


@pytest.fixture(params=sorted(FIXTURES.iterdir()), ids=lambda path: path.stem)
def fixture(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


@pytest.fixture
def sim(fixture):
    sim = Simulation(clock=1_000_000)
    sim.root_key = fixture["rootKey"].encode()
    sim.sources = dict(fixture["sources"])
    sim.objects = {(found["kind"], found["metadata"]["name"]): found for found in fixture["objects"]}
    sim.defaults = Defaults("example.com/newer@sha256:" + "9" * 64, "example.com/kvscope:newer")
    return sim


def test_an_upgrade_keeps_the_version_the_pods_and_every_salt(sim, fixture):
    template, before = sim.template(), sim.status("CacheNamespace", "chat")
    after = sim.settle().status("CacheNamespace", "chat")
    assert (after["version"], after["identity"], after["reason"]) == (2, before["identity"], "Serving")
    assert (sim.template(), sim.events) == (template, [])
    assert {name: sim.salt(name) for name in fixture["salts"]} == fixture["salts"]


def test_a_revocation_is_written_in_a_form_that_the_old_runtime_reads(sim, fixture):
    bundles = sim.delete("Tenant", "a").settle().bundles()
    assert sim.salt("a") == 401 and sim.salt("c") == fixture["salts"]["c"]
    jsonschema.validate(bundles.bundle.model_dump(mode="json"), fixture["readers"]["bundle"])
    jsonschema.validate(bundles.fetch.model_dump(mode="json"), fixture["readers"]["fetch"])


def test_an_old_version_can_still_be_pinned(sim):
    sim.patch("CacheNamespace", "chat", spec={"rollout": {"pinnedVersion": 1}}).settle()
    assert (
        sim.bundles().bundle.version.identity
        == sim.objects["ControllerRevision", "chat-1"]["data"]["version"]["identity"]
    )
