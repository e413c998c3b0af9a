"""Pods as CRI-O, OpenShift, Istio and tainted GPU nodes need them."""

from dataclasses import replace

import pytest

from kvscope.controllers.settings import Settings
from kvscope.plan.core.world import Child
from kvscope.plan.rollout import platforms
from kvscope.plan.status.health import mesh_hint, pod_trouble

DIGEST = "@sha256:" + "a" * 64
IDS = {"runAsUser", "runAsGroup", "fsGroup"}
GPU = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}


def engine_image(sim):
    return sim.template()["spec"]["containers"][0]["image"]


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("vllm/vllm-openai", "docker.io/"),
        ("engine", "docker.io/library/"),
        ("docker.io/vllm/vllm-openai", ""),
        ("localhost/engine", ""),
        ("registry:5000/engine", ""),
    ],
)
def test_pods_name_the_engines_registry(sim, name, prefix):
    sim.sources[f"{name}:latest"] = name + DIGEST
    assert engine_image(sim.serve(engine={"image": f"{name}:latest"})) == prefix + name + DIGEST


def test_the_qualified_default_rolls_no_pod_and_keeps_the_version_at_the_next_restart(sim, monkeypatch):
    default = Settings.model_fields["engine_image"].default
    old = default.removeprefix("docker.io/")
    sim.sources |= {image: image.partition(":")[0] + DIGEST for image in (old, default)}
    sim.defaults = replace(sim.defaults, engine_image=old)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(platforms, "qualified", str)
        before = sim.serve("a").template()
    assert engine_image(sim).startswith("vllm/")

    sim.defaults = replace(sim.defaults, engine_image=default, assigned_users=True)
    assert sim.settle().template() == before
    sim.patch("CacheNamespace", "chat", spec={"rollout": {"drainTimeout": "7s"}}).settle()
    assert engine_image(sim) == "docker.io/vllm/vllm-openai" + DIGEST
    assert sim.status("CacheNamespace", "chat")["version"] == 1


@pytest.mark.parametrize("assigned", [False, True])
def test_no_pod_names_a_user_where_the_cluster_assigns_one(sim, assigned):
    sim.defaults = replace(sim.defaults, assigned_users=assigned)
    sim.serve(storage={"claimName": "store"})
    job = sim.objects["Job", "chat-store-1"]["spec"]["template"]
    sim.patch("Job", "chat-store-1", status={"conditions": [{"type": "Complete", "status": "True"}]}).settle()
    for pod in (job["spec"], sim.template()["spec"]):
        assert pod["securityContext"]["runAsNonRoot"]
        assert IDS & pod["securityContext"].keys() == (set() if assigned else IDS)
        assert not any(IDS & container["securityContext"].keys() for container in pod["containers"])


def test_the_store_job_may_run_where_the_engine_does_and_ends_under_istio(sim):
    own = {"key": "pool", "value": "llm"}
    limits = {"nvidia.com/gpu": 8, "memory": "1Gi", "hugepages-2Mi": "2Mi"}
    spec = {"podTemplate": {"spec": {"tolerations": [own]}}, "resources": {"limits": limits}}
    job = sim.serve(storage={"claimName": "store"}, **spec).objects["Job", "chat-store-1"]["spec"]["template"]
    assert job["spec"]["tolerations"] == [own, GPU]
    assert job["metadata"]["annotations"] == {"sidecar.istio.io/nativeSidecar": "true"}


@pytest.mark.parametrize(
    "reason", ["ImageInspectError", "ErrImageNeverPull", "RegistryUnavailable", "SignatureValidationFailed"]
)
def test_every_way_in_which_an_image_fails_is_reported(reason):
    state = {"waiting": {"reason": reason, "message": "short name mode is enforcing"}}
    status = {"containerStatuses": [{"name": "engine", "state": state}]}
    verdict = pod_trouble(Child({"kind": "Pod", "metadata": {"name": "chat-0"}, "status": status}))
    assert verdict.reason == "ImagePullFailed"
    assert verdict.message.endswith("short name mode is enforcing")


SIDECAR, EXCLUDED = {"sidecar.istio.io/status": "{}"}, "traffic.sidecar.istio.io/excludeInboundPorts"


@pytest.mark.parametrize(
    ("annotations", "remedy"),
    [
        ({}, None),
        (SIDECAR, EXCLUDED),
        (SIDECAR | {EXCLUDED: "18001"}, EXCLUDED),
        (SIDECAR | {EXCLUDED: "15020, 8001"}, None),
        ({"ambient.istio.io/redirection": "enabled"}, "ambient mesh"),
    ],
)
def test_a_silent_pod_in_a_mesh_is_given_the_remedy(annotations, remedy):
    hint = mesh_hint(Child({"kind": "Pod", "metadata": {"name": "chat-0", "annotations": annotations}}))
    assert remedy in hint if remedy else not hint
