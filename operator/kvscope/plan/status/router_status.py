"""What a CacheNamespace's status says of its router."""

from collections.abc import Iterator

from kvscope.api import names
from kvscope.api.cache_namespace_status import Router
from kvscope.plan.core.verdicts import Caution, Verdict, stalled, waiting
from kvscope.plan.core.world import Child, World
from kvscope.plan.rollout import enclosure, workload
from kvscope.plan.rollout.router import objects, switching
from kvscope.plan.serving import Serving
from kvscope.plan.status import health
from kvscope_runtime.contract.pod import SERVING_PORT

_MEANWHILE = "the Service leads straight to the pods, so conversations are not kept on one"


def summary(serving: Serving) -> Router | None:
    cache, fleet = serving.cache, serving.fleet
    if not cache.spec.routing.is_on:
        return None
    ready = sum(pod.ready for pod in fleet.router_pods)
    return Router(ready_replicas=ready, in_service=switching.is_in_service(cache, fleet))


def router_not_ready(serving: Serving) -> Verdict | None:
    cache, fleet = serving.cache, serving.fleet
    if not cache.spec.routing.is_on:
        return None
    if cache.spec.replicas > switching.MOST_PODS:
        message = (
            f"the router takes {switching.MOST_PODS} replicas at most; lower them, or route with your own"
        )
        return stalled("RouterUnavailable", f"{message}; meanwhile {_MEANWHILE}")
    meanwhile = "" if switching.is_in_service(cache, fleet) else f"; meanwhile {_MEANWHILE}"
    deployment = fleet.get("Deployment", objects.name_of(cache))
    if deployment and (refusal := deployment.condition("ReplicaFailure")).get("status") == "True":
        message = f"the router's pods cannot be created: {refusal.get('message')}"
        return stalled("RouterUnavailable", message + meanwhile)
    unready = [pod for pod in fleet.router_pods if not (pod.ready or pod.terminating)]
    if trouble := next(filter(None, map(health.pod_trouble, unready)), None):
        return stalled("RouterUnavailable", trouble.message + meanwhile)
    if not (meanwhile and fleet.ready_pods):
        return None
    needs = (
        f"DNS for {workload.headless_name(cache)}, and NetworkPolicies that let it reach port {SERVING_PORT}"
    )
    if cache.spec.service.tls:
        needs += ", and the certificate's root in the Secret's ca.crt"
    return waiting("RouterStarting", f"waiting for the router to reach a pod; it needs {needs}{meanwhile}")


def cautions(serving: Serving, world: World) -> Iterator[Caution]:
    """Callers whom a NetworkPolicy keeps from the pods could reach them through a router that has none."""
    cache, fleet = serving.cache, serving.fleet
    guards = _guards([pod.child for pod in fleet.pods], world) if fleet.router_pods else []
    if guards and not _guards(fleet.router_pods, world):
        message = (
            f"NetworkPolicy {guards[0].name} limits who may call the pods, and none does so for the router; "
            f"add one for the label {names.ROUTER}={cache.name}"
        )
        yield Caution("RouterExposed", "NoNetworkPolicy", message)


def _guards(pods: list[Child], world: World) -> list[Child]:
    """The policies over these pods, unless one of them opens the serving port to all."""
    labels = [pod.manifest["metadata"]["labels"] for pod in pods]
    policies = list(enclosure.policies_over(labels, "Ingress", world))
    rules = (rule for policy in policies for rule in policy.manifest["spec"].get("ingress") or ())
    ports = (port for rule in rules if not rule.get("from") for port in rule.get("ports") or [{}])
    return [] if any(port.get("port") in (None, SERVING_PORT, "http") for port in ports) else policies
