"""What `cache.offload` does to the pod, and what status, `validate` and `diff` say of tiers."""

import json

import pytest

from kvscope.api.base import amount_of
from kvscope.sandbox.resources import policy, resource, tenant
from kvscope_runtime.contract import features, pod
from tests.support.cli import as_stream, kvscope

GI = 1 << 30
SCRATCH = {"disk": {"size": "100Gi"}}
SHARED = {"disk": {"size": "100Gi", "claimName": "kv"}}
GROUP = {"nodes": 2, "pipelineParallelSize": 2}
NEEDS = f"{pod.NEEDS_FLAG}=tiers"


def serve(sim, offload, **spec):
    return sim.serve("a", cache={"offload": offload}, **spec).template()["spec"]


def variables(spec):
    return {
        each["name"]: each.get("value") for each in spec["containers"][0]["env"] if "TIER" in each["name"]
    }


def tier_of(spec):
    """The engine's mount and its volume."""
    folder = variables(spec)[pod.ENV_DISK_TIER_DIR]
    (mount,) = (each for each in spec["containers"][0]["volumeMounts"] if each["mountPath"] == folder)
    return mount, next(volume for volume in spec["volumes"] if volume["name"] == mount["name"])


def status(sim, condition="Ready"):
    return sim.settle().status("CacheNamespace", "chat", condition)


def test_a_pod_without_a_tier_has_no_trace_of_one(sim):
    spec = serve(sim, {})
    assert "tier" not in json.dumps(spec).lower()
    assert spec["containers"][0]["resources"] == {}


@pytest.mark.parametrize(
    ("offload", "memory", "disk"),
    [
        ({"memory": "64Gi"}, 64 * GI, None),
        ({"memory": 10**9, **SCRATCH}, 10**9, 100 * GI),
        (SCRATCH, 4 * GI, 100 * GI),
        ({"disk": {"size": "1.5Gi"}}, 3 * GI // 2, 3 * GI // 2),
    ],
)
def test_the_engine_is_told_each_size_and_needs_the_feature(sim, offload, memory, disk):
    spec = serve(sim, offload)
    told = variables(spec)
    assert (told[pod.ENV_MEMORY_TIER], told.get(pod.ENV_DISK_TIER)) == (str(memory), disk and str(disk))
    assert NEEDS in spec["containers"][0]["args"]


@pytest.mark.parametrize(
    ("declared", "rendered"),
    [
        ({}, {"requests": {"memory": "8192Mi"}}),
        ({"requests": {"memory": "1Gi"}}, {"requests": {"memory": "9216Mi"}}),
        ({"limits": {"memory": "1G", "cpu": 2}}, {"limits": {"memory": "9146Mi", "cpu": 2}}),
        ({"limits": {"cpu": 2}}, {"limits": {"cpu": 2}, "requests": {"memory": "8192Mi"}}),
        (
            {"requests": {"memory": GI}, "limits": {"memory": "1Gi"}},
            {"requests": {"memory": "9216Mi"}, "limits": {"memory": "9216Mi"}},
        ),
    ],
)
def test_the_memory_tier_comes_on_top_of_the_engines_memory(sim, declared, rendered):
    spec = serve(sim, {"memory": "8Gi"}, resources=declared)
    assert spec["containers"][0]["resources"] == rendered
    assert {"name": "kvscope-shm", "emptyDir": {"medium": "Memory"}} in spec["volumes"]


def test_a_scratch_volume_has_room_to_spare_that_the_pod_asks_for(sim):
    own = {"ephemeral-storage": "1Gi"}
    spec = serve(sim, SCRATCH, resources={"requests": own, "limits": own})
    mount, volume = tier_of(spec)
    room = amount_of(volume["emptyDir"]["sizeLimit"])
    assert not mount["readOnly"]
    assert 110 * GI < room < 111 * GI
    for amounts in spec["containers"][0]["resources"].values():
        assert amount_of(amounts["ephemeral-storage"]) == room + GI


@pytest.mark.parametrize(
    "storage",
    [{}, {"claimName": "kv"}, {"sourceClaims": ["a", "kv"]}, {"claimName": "kv", "sourceClaims": ["kv"]}],
)
def test_a_claim_is_named_once_and_the_engine_writes_only_its_own_folder(sim, storage):
    sim.serve("a", cache={"offload": SHARED}, storage=storage)
    spec = sim.objects["ControllerRevision", "chat-1"]["data"]["template"]["spec"]
    mount, volume = tier_of(spec)
    assert [v for v in spec["volumes"] if v.get("persistentVolumeClaim", {}).get("claimName") == "kv"] == [
        volume
    ]
    assert not volume["persistentVolumeClaim"].get("readOnly")
    engine, fetcher = spec["containers"]
    assert [m for m in engine["volumeMounts"] if m["name"] == mount["name"] and not m["readOnly"]] == [mount]
    assert mount["subPath"].endswith(".chat")
    assert all(m["readOnly"] for m in fetcher["volumeMounts"] if "/claims/" in m["mountPath"])
    assert "ephemeral-storage" not in engine["resources"]["requests"]
    names = {each["name"] for each in spec["volumes"]}
    assert {m["name"] for container in (engine, fetcher) for m in container["volumeMounts"]} <= names


def test_a_sidecar_cannot_name_the_claim_again(sim):
    volumes = [{"name": "mine", "persistentVolumeClaim": {"claimName": "kv"}}]
    sim.serve(cache={"offload": SHARED}, podTemplate={"spec": {"volumes": volumes}})
    assert "the volume mine holds the engine's files" in status(sim, "Stalled")["message"]


def test_worker_pods_get_their_leaders_tiers(sim):
    leader = serve(sim, SHARED, engine=GROUP)
    worker = sim.objects["StatefulSet", "chat-chat"]["spec"]["template"]["spec"]
    assert (variables(worker), tier_of(worker)) == (variables(leader), tier_of(leader))
    assert worker["containers"][0]["resources"] == {"requests": {"memory": "4096Mi"}}


def test_a_group_needs_a_claim_also_when_a_pin_returns_to_it(sim):
    serve(sim, {}, engine=GROUP)
    single = {"nodes": 1, "pipelineParallelSize": 1}
    sim.patch("CacheNamespace", "chat", spec={"engine": single, "cache": {"offload": SCRATCH}})
    assert (status(sim)["version"], status(sim)["reason"]) == (2, "Serving")
    sim.patch("CacheNamespace", "chat", spec={"rollout": {"pinnedVersion": 1}})
    assert "set claimName to a ReadWriteMany claim" in status(sim, "Stalled")["message"]
    assert status(sim)["version"] == 2


def test_a_pinned_version_has_the_tiers_of_the_spec(sim):
    serve(sim, {"memory": "1Gi"})
    sim.patch("CacheNamespace", "chat", spec={"engine": {"dtype": "half"}}).settle()
    change = {"rollout": {"pinnedVersion": 1}, "cache": {"offload": {"memory": "2Gi"}}}
    assert status(sim.patch("CacheNamespace", "chat", spec=change))["version"] == 1
    assert variables(sim.template()["spec"]) == {pod.ENV_MEMORY_TIER: str(2 * GI)}


def test_the_same_sizes_in_other_words_restart_nothing(sim):
    before = serve(sim, SCRATCH)
    same = {"memory": "4096Mi", "disk": {"size": 100 * GI}}
    sim.patch("CacheNamespace", "chat", spec={"cache": {"offload": same}}).settle()
    assert sim.template()["spec"] == before
    assert ("ControllerRevision", "chat-2") not in sim.objects


@pytest.mark.parametrize(
    ("words", "reason", "remedy"),
    [
        ('0/3 nodes are available: persistentvolumeclaim "kv" not found.', "ClaimNotFound", "kv; create it"),
        (
            "0/3 nodes are available: pod has unbound immediate PersistentVolumeClaims.",
            "ClaimNotBound",
            "pvc kv",
        ),
    ],
)
def test_a_claim_that_cannot_be_used_is_not_taken_for_a_lack_of_nodes(sim, words, reason, remedy):
    spec = serve(sim, SHARED)
    unscheduled = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": words}
    found = status(sim.patch("Pod", "chat", spec=spec, status={"conditions": [unscheduled]}), "Stalled")
    assert found["reason"] == reason
    assert remedy in found["message"]
    assert "maxSurge" not in found["message"]


def test_status_has_each_tiers_capacity_in_tokens(sim):
    sim.reports = {"blocks": 100, "block_size": 16, "tier_blocks": {"memory": 1000, "disk": 5000}}
    serve(sim, SCRATCH)
    capacity = status(sim)["capacity"]
    assert (capacity["tokens"], capacity["memoryTokens"], capacity["diskTokens"]) == (1600, 16_000, 80_000)


def test_expiry_is_enforced_only_by_pods_that_have_it(sim):
    sim.reports = {"features": set(features.ALL) - {features.EXPIRY}}
    sim.serve("a").apply(policy("everyone", cache="chat", tenantSelector={}, retention={"maxIdle": "1h"}))
    assert "feature expiry" in sim.settle().status("SharingPolicy", "everyone", "Stalled")["message"]
    sim.reports = {"features": {*features.ALL, features.EXPIRY}}
    assert sim.settle().status("SharingPolicy", "everyone")["reason"] == "Enforced"
    sim.reports |= {"disabled": {features.EXPIRY: "the hook is gone"}}
    assert sim.settle().status("SharingPolicy", "everyone")["reason"] == "PartlyEnforced"


def test_a_policy_says_when_its_part_of_the_tiers_does_nothing(sim):
    def found(condition):
        return sim.settle().status("SharingPolicy", "everyone", condition)["message"]

    sim.serve("a").patch("SharingPolicy", "everyone", spec={"budget": {"offload": {"limit": "10%"}}})
    assert "chat has no tier; set its cache.offload" in found("BudgetUnused")
    sim.patch("CacheNamespace", "chat", spec={"cache": {"offload": {"memory": "1Gi"}}})
    assert (found("BudgetUnused"), found("FeaturesDisabled")) == (None, None)
    sim.reports = {"disabled": {features.TIERS: "the model cannot"}}
    assert found("Ready").endswith("only in part: tiers is off: the model cannot")
    sim.patch("SharingPolicy", "everyone", spec={"retention": {"maxTier": "Device"}})
    assert "maxTier is Device" in found("BudgetUnused")


def files(offload, *, engine=None, **terms):
    return as_stream(
        resource("Model", "base", source={"uri": "hf://org/base@main"}),
        resource(
            "CacheNamespace",
            "chat",
            modelRef={"name": "base"},
            cache={"offload": offload},
            engine=engine or {},
        ),
        policy("everyone", cache="chat", tenantSelector={}, **terms),
        policy("bank", cache="chat", tenants=["b"], priority=1, retention={"maxTier": "Memory"}),
        *(item for name in "ab" for item in tenant(name, key=name * 20)),
    )


@pytest.mark.parametrize(
    ("given", "code", "words"),
    [
        (files(SHARED, engine=GROUP, budget={"offload": {"limit": "10%"}}), 0, "valid"),
        (files(SCRATCH, engine=GROUP), 1, "spec.cache.offload.disk: set claimName"),
        (files({}, budget={"offload": {"limit": "10%"}}), 0, "spec.budget.offload: has no effect"),
        *(
            (files({}, engine={"args": [flag]}), 1, "set cache.offload")
            for flag in (
                "--kv-offloading-size=8",
                "--kv-offloading-backend=native",
                "--kv-transfer-config={}",
            )
        ),
    ],
    ids=range(6),
)
def test_validate(given, code, words):
    output = " ".join(kvscope("validate", "-f", "-", stdin=given, code=code).output.split())
    assert words in output
    assert ("warning" in output) == ("no effect" in words)


@pytest.fixture
def diff(tmp_path):
    def run(old, new):
        (tmp_path / "old.yaml").write_text(old)
        flags = ("--against", tmp_path / "old.yaml", "-o", "json")
        (found,) = json.loads(kvscope("diff", "-f", "-", *flags, stdin=new, code=1).stdout)["namespaces"]
        chat = found["cacheNamespaces"][0]
        return found | chat | {"cold": [name for entry in chat["cold"] for name in entry["tenants"]]}

    return run


def test_diff_knows_who_stays_warm_on_a_claim(diff):
    grown = diff(files(SHARED), files(SHARED | {"memory": "8Gi"}))
    assert (grown["roll"]["newVersion"], grown["roll"]["cause"]) == (False, "cache.offload changed")
    assert grown["cold"] == ["b"]
    assert diff(files(SCRATCH), files(SCRATCH | {"memory": "8Gi"}))["cold"] == ["a", "b"]
    assert diff(files(SCRATCH), files(SHARED))["cold"] == ["a", "b"]
    assert diff(files(SHARED), files(SHARED, engine={"dtype": "half"}))["cold"] == ["a", "b"]


def test_diff_shows_terms_for_tiers_and_a_budget_that_would_do_nothing(diff):
    found = diff(files({}), files({}, budget={"offload": {"limit": "10%"}}, retention={"maxIdle": "1h"}))
    assert found["roll"] is None
    assert found["other"] == [
        "the budget of a goes from none to offload.limit 10%",
        "the retention of a goes from maxTier Disk to maxIdle 1h and maxTier Disk",
    ]
    assert "spec.budget.offload has no effect" in found["problems"][0]
