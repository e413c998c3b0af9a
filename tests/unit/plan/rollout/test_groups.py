"""A leader's worker pods and NetworkPolicy in the plan. The simulation's one leader is the pod `chat`."""

import pytest

from kvscope.api import names
from kvscope.sandbox.resources import resource
from kvscope_runtime.contract import pod
from tests.support.cli import as_stream, kvscope

GROUP = "chat-chat"
MEMBERS = [{"podSelector": {"matchLabels": {names.POD_GROUP: GROUP}}}]
ENGINE = {"nodes": 3, "pipelineParallelSize": 3}


@pytest.fixture
def group(sim):
    return sim.serve("a", engine=ENGINE)


def workers(sim):
    return sim.objects["StatefulSet", GROUP]["spec"]


def enclosure(sim):
    return sim.objects["NetworkPolicy", GROUP]["spec"]


def variables(template):
    return {each["name"]: each.get("value") for each in template["spec"]["containers"][0]["env"]}


def users_policy(**spec):
    spec = {"podSelector": {}, "policyTypes": ["Ingress"]} | spec
    return {"kind": "NetworkPolicy", "metadata": {"name": "theirs"}, "spec": spec}


def test_a_single_pod_has_no_group(sim):
    sim.serve("a", engine={"pipelineParallelSize": 2})
    assert not {kind for kind, _ in sim.objects} & {"StatefulSet", "NetworkPolicy"}
    assert variables(sim.template())["VLLM_HOST_IP"] == "127.0.0.1"


def test_workers_run_what_their_leader_does_and_are_in_no_service(group):
    own, leaders = workers(group)["template"], group.template()
    assert (workers(group)["replicas"], workers(group)["ordinals"]) == (2, {"start": 1})
    assert own["spec"]["volumes"] == leaders["spec"]["volumes"]
    for theirs, leads in zip(own["spec"]["containers"], leaders["spec"]["containers"], strict=True):
        assert all(theirs.get(key) == leads.get(key) for key in ("image", "command", "args", "resources"))
    assert variables(own) == variables(leaders) | {
        pod.ENV_LEADER: "chat",
        pod.ENV_LEADER_ADDRESS: "127.0.0.1",
    }
    assert names.SERVING not in own["metadata"]["labels"]
    assert own["spec"]["terminationGracePeriodSeconds"] > leaders["spec"]["terminationGracePeriodSeconds"]


def test_no_worker_starts_before_the_groups_ports_are_closed(group):
    group.delete("StatefulSet", GROUP).delete("NetworkPolicy", GROUP).step()
    assert ("NetworkPolicy", GROUP) in group.objects
    assert ("StatefulSet", GROUP) not in group.objects
    assert ("StatefulSet", GROUP) in group.settle().objects


def test_a_leader_that_outlasts_a_roll_keeps_workers_of_its_own_version(group):
    leader, before = group.objects["Pod", "chat"], workers(group)
    for length in (1024, 2048, 4096):
        spec = {"engine": {"maxModelLen": length}, "rollout": {"historyLimit": 1}}
        group.patch("CacheNamespace", "chat", spec=spec)
        for _ in range(6):
            group.step()
            group.objects["Pod", "chat"] = leader
    group.delete("StatefulSet", GROUP).settle()
    assert "--max-model-len=4096" in group.template()["spec"]["containers"][0]["args"]
    assert workers(group) == before


def test_workers_follow_their_leader_to_a_new_address(group):
    old = group.objects["StatefulSet", GROUP]["metadata"]["uid"]
    group.patch("Pod", "chat", status={"podIP": "127.0.0.2"}).settle()
    assert group.objects["StatefulSet", GROUP]["metadata"]["uid"] != old
    assert variables(workers(group)["template"])[pod.ENV_LEADER_ADDRESS] == "127.0.0.2"


def test_workers_stay_while_their_leader_drains_and_go_when_it_has_failed(group):
    group.patch("Pod", "chat", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"}).settle()
    assert {("StatefulSet", GROUP), ("NetworkPolicy", GROUP)} <= group.objects.keys()
    group.patch("Pod", "chat", status={"phase": "Failed"}).settle()
    assert not {("StatefulSet", GROUP), ("NetworkPolicy", GROUP)} & group.objects.keys()


def test_others_reach_only_the_ports_that_the_pods_declare(sim):
    sidecar = {"name": "exporter", "image": "exporter", "ports": [{"containerPort": 9400}]}
    sim.serve("a", engine=ENGINE, podTemplate={"spec": {"containers": [sidecar]}})
    ports = [{"port": port, "protocol": "TCP"} for port in (8000, 8001, 9400)]
    assert enclosure(sim) == MEMBERS[0] | {
        "policyTypes": ["Ingress"],
        "ingress": [{"from": MEMBERS}, {"ports": ports}],
    }


def test_it_opens_nothing_that_a_users_policy_closes_but_the_way_between_its_pods(group):
    alone = enclosure(group)
    group.apply(users_policy(podSelector={"matchLabels": {"app": "other"}})).settle()
    assert enclosure(group) == alone
    group.apply(users_policy(policyTypes=["Ingress", "Egress"])).settle()
    assert (enclosure(group)["ingress"], enclosure(group)["egress"]) == (
        [{"from": MEMBERS}],
        [{"to": MEMBERS}],
    )


@pytest.mark.parametrize(
    ("rule", "exposed"),
    [
        ({"ports": [{"port": 8000}, {"port": "admin"}]}, False),
        ({"ports": [{"protocol": "UDP"}]}, False),
        ({"from": [{"podSelector": {}}]}, True),
        ({"ports": [{"protocol": "TCP"}]}, True),
        ({"ports": [{"port": 1024, "endPort": 65535}]}, True),
    ],
)
def test_a_users_policy_that_opens_the_groups_ports_is_named(group, rule, exposed):
    group.apply(users_policy(ingress=[rule])).settle()
    message = group.status("CacheNamespace", "chat", "RendezvousExposed")["message"]
    assert ("NetworkPolicy theirs" in (message or "")) == exposed


def test_rdma_settings_reach_every_pod(sim):
    env = [{"name": "NCCL_IB_HCA", "value": "mlx5"}, {"name": "NCCL_SOCKET_IFNAME", "value": "net1"}]
    networks = {"k8s.v1.cni.cncf.io/networks": "rdma"}
    sim.serve(
        "a",
        engine=ENGINE | {"env": env},
        resources={"limits": {"nvidia.com/gpu": 1, "rdma/hca": 1}},
        podTemplate={"metadata": {"annotations": networks}},
    )
    for template in (sim.template(), workers(sim)["template"]):
        assert {"NCCL_IB_HCA": "mlx5", "NCCL_SOCKET_IFNAME": "net1"}.items() <= variables(template).items()
        assert "rdma/hca" in template["spec"]["containers"][0]["resources"]["limits"]
        assert networks.items() <= template["metadata"]["annotations"].items()


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ({"nodes": 2}, "nodes must divide"),
        ({"args": ["--pipeline-parallel-size=3"]}, "set spec.engine.pipelineParallelSize"),
        ({"args": ["--master-port=1"]}, "kvscope sets it for each pod"),
        ({"args": ["--distributed-executor-backend=ray"]}, "vLLM's own, mp"),
        ({"env": [{"name": "VLLM_HOST_IP", "value": "10.0.0.1"}]}, "its own address"),
    ],
)
def test_validate_refuses_what_a_group_cannot_run_with(engine, cause):
    cache = resource("CacheNamespace", "chat", modelRef={"name": "base"}, engine=ENGINE | engine)
    assert cause in " ".join(kvscope("validate", "-f", "-", stdin=as_stream(cache), code=1).output.split())
