"""Keeps all but a group's own pods from the ports on which vLLM's processes talk, without authentication.

Those ports are chosen at random, so the policy closes all but the ones that the pods declare. NetworkPolicies
only add to each other, so it opens those only while no policy of the user's decides who may reach them.
"""

from collections.abc import Iterator, Mapping, Sequence

from pydantic import ValidationError

from kvscope.api import names
from kvscope.api.selector import Selector
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.verdicts import Caution
from kvscope.plan.core.world import Child, Manifest, World
from kvscope_runtime.contract.pod import SERVING_PORT

_FIRST_RANDOM_PORT = 32768


def policy_spec(world: World, leader: Child, workers: Manifest, *, group: str) -> Manifest:
    members = {"matchLabels": {names.POD_GROUP: group}}
    pods = [_labels(leader) | {names.POD_GROUP: group}, workers["metadata"]["labels"]]
    spec: Manifest = {
        "podSelector": members,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": members}]}],
    }
    if not any(policies_over(pods, "Ingress", world)):
        declared = {
            (port["containerPort"], port.get("protocol", "TCP"))
            for container in workers["spec"]["containers"]
            for port in container.get("ports") or ()
        }
        ports = sorted({(SERVING_PORT, "TCP"), *declared})
        spec["ingress"].append({"ports": [{"port": port, "protocol": protocol} for port, protocol in ports]})
    # Where nothing limits egress, a rule for it would be the first to.
    if all(any(policies_over([labels], "Egress", world)) for labels in pods):
        spec |= {"policyTypes": ["Ingress", "Egress"], "egress": [{"to": [{"podSelector": members}]}]}
    return spec


def exposure(world: World, fleet: Fleet) -> Iterator[Caution]:
    pods = [_labels(pod.child) for pod in fleet.all_pods if pod.child.label(names.POD_GROUP)]
    for policy in policies_over(pods, "Ingress", world):
        if any(map(_opens_random_ports, policy.manifest["spec"].get("ingress") or ())):
            message = (
                f"NetworkPolicy {policy.name} lets others reach the ports on which a group's pods talk, and "
                "whoever does can read every tenant's prompts; list ports in each of its ingress rules"
            )
            yield Caution("RendezvousExposed", "OpenedByNetworkPolicy", message)


def _opens_random_ports(rule: Manifest) -> bool:
    ports = [port for port in rule.get("ports") or [{}] if port.get("protocol", "TCP") == "TCP"]
    return any("port" not in port or port.get("endPort", 0) >= _FIRST_RANDOM_PORT for port in ports)


def policies_over(pods: Sequence[Mapping[str, str]], direction: str, world: World) -> Iterator[Child]:
    for policy in world.network_policies:
        spec = policy.manifest["spec"]
        if direction in spec["policyTypes"] and any(_selects(spec.get("podSelector"), pod) for pod in pods):
            yield policy


def _selects(selector: Manifest | None, labels: Mapping[str, str]) -> bool:
    try:
        return Selector.model_validate(selector or {}).matches(labels)
    except ValidationError:  # Larger than a Tenant's may be.
        return True


def _labels(pod: Child) -> dict[str, str]:
    return dict(pod.manifest["metadata"]["labels"])
