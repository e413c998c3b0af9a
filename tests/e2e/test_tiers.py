"""Cache tiers from the spec to the files. What starts more than one pod runs only in `make test-tiers`."""

import json
import os
import time

import pytest

from kvscope.api.offload import CLAIM_FOLDER
from kvscope.sandbox import observing
from kvscope.sandbox.resources import resource
from tests.e2e.site import CACHE, MODEL, new_prompt, serving
from tests.support.cluster import claim, pod
from tests.support.monitoring import DASHBOARD, TIER_PANELS, interpolate, prometheus
from tests.support.waiting import eventually

long = pytest.mark.skipif("KVSCOPE_TEST_TIERS" not in os.environ, reason="run make test-tiers")

SHARED = {"memory": "16Mi", "disk": {"size": "64Mi", "claimName": "kv"}}
LIST_FILES = (
    "import pathlib, sys; print(*(p.name for p in pathlib.Path(sys.argv[1]).rglob('[!.]*') if p.is_file()))"
)


@pytest.fixture(scope="module")
def site(cluster):
    """Its claim is the store too, which a pod must not name twice."""
    spec = {"cache": {"offload": SHARED}, "storage": {"claimName": "kv"}}
    with serving(cluster, "tiers", beside=[claim("kv")], **spec) as site:
        yield site


def from_tier(site, tenant, prompt, tier):
    skip = {"Cache-Control": f"kvscope-tier={tier}"}
    return eventually(
        lambda: (answer := site.ask(tenant, prompt, extra_headers=skip)).cached and answer, interval=2
    )


def told(site, answer):
    return " ".join(site.kvscope("explain", answer.request_id).split())


def files(site):
    """The names of the tier's files, as a pod of the user's own finds them on the claim."""
    name, mounts = f"list-{time.time_ns()}", [{"name": "kv", "mountPath": "/kv"}]
    container = site.cluster.container(LIST_FILES, f"/kv/{CLAIM_FOLDER}", volumeMounts=mounts)
    volumes = [{"name": "kv", "persistentVolumeClaim": {"claimName": "kv"}}]
    site.kubectl.apply(pod(name, container, volumes=volumes, restartPolicy="Never"))
    site.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", f"pod/{name}", "--timeout=120s")
    return set(site.kubectl("logs", name).split())


def passes_verify(site):
    for target in site.verify("--prompt-tokens=512"):
        for tier in ("memory", "disk"):
            check = target["checks"][f"{tier}-tier"]
            assert (check["verdict"], check["prompts"], check["hits"]) == ("pass", 6, 0)
            assert check["cachedTokens"] > 400


def test_a_rotation_removes_the_scopes_files_and_no_others(site):
    retired, other = site.admitted(2)
    prompt = new_prompt()
    from_tier(site, other, prompt, "disk")
    before = files(site)
    from_tier(site, retired, prompt, "disk")
    own = files(site) - before
    assert own

    assert json.loads(site.kvscope("rotate", f"tenant/{retired}", "--wait", "-o", "json"))["erased"]

    assert files(site) == before
    assert site.ask(retired, prompt).cached == 0
    assert from_tier(site, other, prompt, "disk").cached == 256


def test_both_tiers_pass_verify(site):
    passes_verify(site)


def test_the_commands_and_the_dashboard_say_which_tier_served(site, tmp_path):
    (tenant,) = site.admitted(1, budget={"offload": {"limit": 2048}}, retention={"maxIdle": "1h"})
    prompt = new_prompt()
    site.ask(tenant, prompt)
    for tier in ("memory", "disk"):
        assert f"256 from the {tier} tier" in told(site, from_tier(site, tenant, prompt, tier))

    capacity, drawn = site.status()["capacity"], site.kvscope("status")
    assert capacity["tokens"] < capacity["memoryTokens"] < capacity["diskTokens"]
    assert f"Tier disk  {capacity['diskTokens']:,} tokens on the claim kv" in drawn
    assert "offload.limit 2048, maxIdle 1h" in drawn

    def top_has_it():
        (usage,) = json.loads(site.kvscope("top", "--direct", "-o", "json"))["cacheNamespaces"]
        (own,) = (each["tiers"] for each in usage["tenants"] if each["tenant"] == tenant)
        assert list(own.values()) == [{"served": 256, "held": 256, "limit": 2048, "guaranteed": None}] * 2
        return [usage["tiers"][tier]["limit"] for tier in own]

    assert eventually(top_has_it) == [capacity["memoryTokens"], capacity["diskTokens"]]

    chosen = {"namespace": site.kubectl.namespace, "cache_namespace": CACHE}
    panels = [panel for panel in DASHBOARD["panels"] if panel["title"] in TIER_PANELS]
    queries = [interpolate(target["expr"], **chosen) for panel in panels for target in panel["targets"]]
    with prometheus(tmp_path, site.kubectl.kubeconfig) as query:
        eventually(lambda: all(map(query, queries)))
        held = {
            (each["metric"]["scope"], each["metric"]["tier"]): each["value"][1] for each in query(queries[3])
        }
    assert held[f"tenant/{tenant}", "disk"] == "256"


@long
def test_verify_leaves_out_a_caller_whose_policy_closes_the_disk(site):
    tenants = [*site.admitted(1, retention={"maxTier": "Memory"}), *site.admitted(2)]
    keys = {f"KEY_{number}": site.keys[tenant] for number, tenant in enumerate(tenants)}
    flags = ("--trials=30", "--prompt-tokens=512", "--json", *(f"--key-env={name}" for name in keys))
    (target,) = json.loads(site.kvscope("verify", CACHE, *flags, **keys))["targets"]
    assert [target["checks"][f"{tier}-tier"]["prompts"] for tier in ("memory", "disk")] == [9, 6]
    assert "none of $KEY_0 did" in target["checks"]["disk-tier"]["summary"]


@long
def test_a_replaced_pod_and_a_second_replica_start_warm(site):
    owner, other = site.admitted(2)
    (never_on_disk,) = site.admitted(1, retention={"maxTier": "Memory"})
    prompt, model = new_prompt(), site.resolved_files(f"model/{MODEL}")
    from_tier(site, never_on_disk, prompt, "memory")
    from_tier(site, owner, prompt, "disk")
    (old,) = site.restarts()

    site.kubectl("delete", "pod", old)
    site.scale(2)

    for new in site.pods():
        url = f"http://{new['status']['podIP']}:8000"
        answer = site.ask(owner, prompt, url=url)
        assert (answer.cached, answer.is_from(model)) == (256, True)
        assert "256 from the disk tier" in told(site, answer)
        assert site.ask(never_on_disk, prompt, url=url).cached == 0
    assert site.ask(other, prompt).cached == 0
    site.scale(1)


@long
def test_a_move_to_the_scratch_volume_restarts_the_pod_within_its_version(site):
    before = site.restarts()
    offload = {"memory": None, "disk": {"size": "32Mi", "claimName": None}}
    site.kubectl.patch(f"cachenamespace/{CACHE}", {"spec": {"cache": {"offload": offload}}})
    eventually(lambda: site.status()["lastRoll"]["cause"] == "cache.offload changed")
    site.settle(version=1)
    assert before.keys().isdisjoint(site.restarts())
    passes_verify(site)


@long
@pytest.mark.skipif("KVSCOPE_E2E_KUBECONFIG" not in os.environ, reason="the sandbox has no scheduler")
def test_a_missing_claim_is_named(site):
    offload = {"disk": {"size": "1Gi", "claimName": "misspelt"}}
    site.kubectl.apply(
        resource("CacheNamespace", "lost", modelRef={"name": MODEL}, cache={"offload": offload})
    )
    site.kubectl("wait", "--for=condition=Stalled", "--timeout=120s", "cachenamespace/lost")
    found = observing.condition(site.kubectl.get("cachenamespace/lost"))
    assert (found["reason"], "needs the claim misspelt" in found["message"]) == ("ClaimNotFound", True)
