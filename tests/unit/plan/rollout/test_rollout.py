"""History, the shared store, and adapters' revisions."""

import pytest

from kvscope.sandbox.resources import resource, secret


def new_weights(sim, text):
    sim.sources["hf://org/base"]["model.safetensors"] = text
    return sim.settle()


def adapter(sim, name="support", *, weights="one", **spec):
    uri = spec.pop("uri", f"hf://org/{name}")
    sim.sources[uri] = {"adapter_model.safetensors": weights}
    return sim.apply(
        resource("Adapter", name, modelRef={"name": "base"}, source={"uri": uri}, **spec)
    ).settle()


def served_adapters(sim):
    return {entry.name: entry.active for entry in sim.bundles().bundle.adapters}


def recorded(sim):
    records = (o["data"] for (kind, _), o in sim.objects.items() if kind == "ControllerRevision")
    return sorted(record["version"]["number"] for record in records)


@pytest.fixture
def lora(sim):
    return sim.serve("a", engine={"maxLoras": 1})


def test_history_is_bounded_in_versions_and_in_restarts(sim):
    sim.serve(rollout={"historyLimit": 2})
    for round in range(4):
        new_weights(sim, str(round))
    assert recorded(sim) == [4, 5]
    for cpu in range(1, 5):
        sim.patch("CacheNamespace", "chat", spec={"resources": {"limits": {"cpu": cpu}}}).settle()
    assert recorded(sim) == [4, 5, 5]


def test_a_number_is_not_used_again_after_a_pin(sim):
    new_weights(new_weights(sim.serve(), "two"), "three")
    sim.patch("CacheNamespace", "chat", spec={"rollout": {"pinnedVersion": 1, "historyLimit": 1}}).settle()
    assert new_weights(sim, "four").status("CacheNamespace", "chat")["version"] == 1
    sim.patch("CacheNamespace", "chat", spec={"rollout": {"pinnedVersion": None}}).settle()
    assert sim.status("CacheNamespace", "chat")["version"] == 4


def test_no_old_pod_stops_before_the_store_is_filled(sim):
    def finish(job):
        sim.patch("Job", job, status={"conditions": [{"type": "Complete", "status": "True"}]}).settle()

    sim.serve("a", storage={"claimName": "store"}, resources={"limits": {"nvidia.com/gpu": 8}})
    assert ("Deployment", "chat") not in sim.objects
    assert "nvidia" not in str(sim.objects["Job", "chat-store-1"]["spec"]["template"]["spec"]["containers"])
    finish("chat-store-1")
    template = sim.template()

    assert new_weights(sim, "two").status("CacheNamespace", "chat")["reason"] == "FillingStore"
    sim.patch("CacheNamespace", "chat", spec={"replicas": 2}).settle()
    assert sim.objects["Deployment", "chat"]["spec"]["replicas"] == 2
    assert sim.template() == template
    finish("chat-store-2")
    assert sim.template() != template
    assert not [name for kind, name in sim.objects if kind == "Job"]


def test_a_sidecar_cannot_mount_the_store(sim):
    volumes = [{"name": "mine", "persistentVolumeClaim": {"claimName": "store"}}]
    sim.serve(storage={"claimName": "store"}, podTemplate={"spec": {"volumes": volumes}})
    assert "the volume mine holds the engine's files" in sim.status("CacheNamespace", "chat")["message"]


@pytest.mark.parametrize("spec", [{"resources": {"limits": {"cpu": 2}}}, {"engine": {"dtype": "half"}}])
def test_manual_approval_covers_any_restart_even_with_the_deployment_gone(sim, spec):
    template = sim.serve(rollout={"approval": "Manual"}).template()
    pending = (
        sim.patch("CacheNamespace", "chat", spec=spec).settle().status("CacheNamespace", "chat")["pending"]
    )
    assert sim.delete("Deployment", "chat").delete("Pod", "chat").settle().template() == template
    assert (
        sim.annotate("CacheNamespace", "chat", "approve", pending["digest"]).settle().template() != template
    )


def test_manual_approval_covers_an_adapter_revision(lora):
    lora.patch("CacheNamespace", "chat", spec={"rollout": {"approval": "Manual"}})
    first = served_adapters(adapter(lora))
    reviewed = adapter(lora, weights="two").status("CacheNamespace", "chat")["pending"]
    assert reviewed["changes"][0].startswith("Adapter support moves to main@")
    adapter(lora, weights="three").annotate("CacheNamespace", "chat", "approve", reviewed["digest"]).settle()
    assert served_adapters(lora) == first
    assert lora.status("Adapter", "support")["reason"] == "AwaitingApproval"

    digest = lora.status("CacheNamespace", "chat")["pending"]["digest"]
    lora.annotate("CacheNamespace", "chat", "approve", digest).settle()
    assert served_adapters(lora) == {"support": lora.status("Adapter", "support")["resolved"]["digest"]}


def test_an_alias_switches_only_once_the_pods_have_the_new_revision(lora):
    first = served_adapters(adapter(lora))
    lora.loads = lambda digest: "ready" if digest == first["support"] else "pending"
    assert served_adapters(adapter(lora, weights="two")) == first
    assert [d.role for d in lora.bundles().fetch.downloads] == ["model", "adapter", "adapter"]
    lora.loads = lambda digest: "ready"
    assert served_adapters(lora.settle()) != first
    assert [d.role for d in lora.bundles().fetch.downloads] == ["model", "adapter"]


def test_an_alias_does_not_switch_on_a_report_about_an_older_bundle(lora):
    first = served_adapters(adapter(lora))
    lora.reports["serial"] = lora.bundles().bundle.serial
    assert served_adapters(adapter(lora, weights="two")) == first
    del lora.reports["serial"]
    assert served_adapters(lora.settle()) != first


def test_a_base_that_moves_takes_a_bound_adapter_out_of_service(lora):
    adapter(lora, "free")
    adapter(lora, "bound", weights="two", baseDigest=lora.status("Model", "base")["resolved"]["digest"])
    assert served_adapters(lora).keys() == {"free", "bound"}
    assert served_adapters(new_weights(lora, "two")).keys() == {"free"}
    assert lora.status("Adapter", "bound", "Stalled")["reason"] == "BaseMismatch"

    base = lora.status("Model", "base")["resolved"]["digest"]
    adapter(lora, "bound", uri="hf://org/retrained", weights="three", baseDigest=base)
    assert lora.status("Adapter", "bound")["reason"] == "Serving"
    assert served_adapters(lora)["bound"] == lora.status("Adapter", "bound")["resolved"]["digest"]


def test_a_new_adapter_cannot_take_a_served_name(lora):
    adapter(
        adapter(adapter(lora, "z-first"), "a-second", servedNames=["z-first"]), "third", servedNames=["base"]
    )
    assert served_adapters(lora).keys() == {"z-first"}
    assert {lora.status("Adapter", name)["reason"] for name in ("a-second", "third")} == {"NameTaken"}


def test_an_adapter_that_cannot_be_served_says_what_to_set(sim):
    assert (
        "engine.maxLoras" in adapter(sim.serve(), uri="pvc://loras/a").status("Adapter", "support")["message"]
    )
    sim.patch("CacheNamespace", "chat", spec={"engine": {"maxLoras": 1}}).settle()
    assert "storage.sourceClaims" in sim.status("Adapter", "support")["message"]
    sim.patch("CacheNamespace", "chat", spec={"storage": {"sourceClaims": ["loras"]}}).settle()
    assert sim.status("Adapter", "support")["reason"] == "Serving"


def test_credentials_reach_the_fetcher_alone_and_only_for_their_own_endpoint(sim):
    sim.apply(secret("token", token="for-the-hub"))
    sim.serve().patch("Model", "base", spec={"source": {"secretRef": {"name": "token"}}}).settle()
    assert sim.bundles().fetch.downloads[0].access.secret == {"token": "for-the-hub"}
    assert (
        "for-the-hub" not in sim.bundles().bundle.model_dump_json() + sim.bundles().ledger.model_dump_json()
    )

    sim.apply(secret("token", token="for-the-mirror"))
    sim.patch(
        "Model", "base", spec={"source": {"uri": "hf://org/down", "endpoint": "https://mirror"}}
    ).settle()
    (download,) = sim.bundles().fetch.downloads
    assert (download.artifact.endpoint, download.access.secret) == (None, {})
