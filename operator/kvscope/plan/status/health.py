"""Checks of a CacheNamespace's pods and children, each named for what it finds."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from kvscope.api import names
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.verdicts import Verdict, listing, stalled, waiting
from kvscope.plan.core.world import Child
from kvscope.plan.serving import Serving
from kvscope_runtime.contract.encoding import short
from kvscope_runtime.contract.pod import ADMIN_PORT, REFUSAL

_CANNOT_START = {
    "ErrImagePull": "ImagePullFailed",
    "ImagePullBackOff": "ImagePullFailed",
    "InvalidImageName": "ImagePullFailed",
    "ImageInspectError": "ImagePullFailed",
    "ErrImageNeverPull": "ImagePullFailed",
    "RegistryUnavailable": "ImagePullFailed",
    "SignatureValidationFailed": "ImagePullFailed",
    "CreateContainerConfigError": "PodCannotStart",
    "CreateContainerError": "PodCannotStart",
    "RunContainerError": "PodCannotStart",
}
_ISTIO_EXCLUDED = "traffic.sidecar.istio.io/excludeInboundPorts"
_MORE_MEMORY = {
    "engine": "raise resources.limits.memory",
    "fetcher": "raise runtime.resources.limits.memory",
    "runtime": "raise runtime.resources.limits.memory",
}


def store_not_filled(serving: Serving) -> Verdict | None:
    fleet = serving.fleet
    current = fleet.history.current
    if current is None or current is fleet.deployed or not current.store_claim:
        return None
    jobs = {job.name for job in fleet.all("Job") if job.name.endswith(f"-store-{fleet.history.sequence}")}
    pods = [pod for pod in fleet.store_pods if pod.label("batch.kubernetes.io/job-name") in jobs]
    for pod in sorted(pods, key=lambda pod: pod.manifest["metadata"]["creationTimestamp"], reverse=True):
        if trouble := pod_trouble(pod):
            return stalled(
                "StoreNotFilled", f"the claim {current.store_claim} is not filled: {trouble.message}"
            )
    return waiting("FillingStore", f"filling the claim {current.store_claim} before any pod stops")


def pods_cannot_run(serving: Serving) -> Verdict | None:
    fleet = serving.fleet
    refusal = fleet.deployment.condition("ReplicaFailure") if fleet.deployment else {}
    if refusal.get("status") == "True":
        return stalled("PodsRefused", f"pods cannot be created: {refusal.get('message')}")
    # A pod that is stopping is about to give its GPU back.
    freeing = any(pod.child.terminating for pod in fleet.all_pods)
    for pod in fleet.all_pods:
        if pod.ready or pod.child.terminating:
            continue
        if trouble := _claim_unusable(pod.child):
            return trouble
        if not freeing and (trouble := _unschedulable(pod.child)):
            return stalled(trouble.reason, f"{trouble.message} ({_room_for(trouble.message)})")
        if trouble := _failing_container(pod.child):
            # One pod's fault may fail the others too, and any of them may be the one.
            others = filter(None, (_failing_container(each.child) for each in fleet.workers_of(pod)))
            messages = dict.fromkeys([trouble.message, *(other.message for other in others)])
            return stalled(trouble.reason, "; ".join(messages))
    return None


def pods_not_ready(serving: Serving) -> Verdict | None:
    fleet, wanted = serving.fleet, serving.cache.spec.replicas
    current = fleet.history.current
    if serving.roll and not serving.pending:
        return waiting(
            "Progressing", f"rolling to version {serving.roll.version.number}: {serving.roll.cause}"
        )
    if current is None or (current is fleet.deployed and _is_complete(fleet, wanted)):
        return None
    arrived = sum(pod.identity == short(current.version.digest) for pod in fleet.ready_pods)
    unit = "groups" if current.engine.nodes > 1 else "pods"
    message = f"rolling out version {current.version.number}: {arrived} of {wanted} {unit} are Ready on it"
    problems = (
        f"; pod {p.child.name}: {p.report.problem}" for p in fleet.all_pods if p.report and p.report.problem
    )
    message += next(problems, "") or next(_missing_workers(fleet), "")
    progress = fleet.deployment.condition("Progressing") if fleet.deployment else {}
    if current is fleet.deployed and progress.get("reason") == "ProgressDeadlineExceeded":
        return stalled("ProgressDeadlineExceeded", f"no progress within rollout.progressDeadline: {message}")
    return waiting("Progressing", message)


def policy_not_confirmed(serving: Serving) -> Verdict | None:
    if serving.confirmed:
        return None
    late = [pod for pod in serving.fleet.ready_pods if not serving.has_confirmed(pod)]
    for pod in late:
        if pod.contact and (pod.contact.overdue or pod.child.label(names.SERVING) != "true"):
            cause = (
                (pod.report and pod.report.bundle_error)
                or (pod.contact.error and pod.contact.error + mesh_hint(pod.child))
                or "its kubelet has not delivered the bundle"
            )
            return stalled("PolicyNotEnforced", f"pod {pod.child.name} has not confirmed the policy: {cause}")
    who = listing([pod.child.name for pod in late]) or "the pods"
    return waiting("Enforcing", f"waiting for {who} of {serving.cache.name} to confirm the policy")


def mesh_hint(pod: Child) -> str:
    annotations = pod.manifest["metadata"].get("annotations") or {}
    if annotations.get("ambient.istio.io/redirection") == "enabled":
        return "; under Istio's strict mTLS, add the operator's namespace to the ambient mesh"
    excluded = annotations.get(_ISTIO_EXCLUDED, "").replace(",", " ").split()
    if "sidecar.istio.io/status" in annotations and str(ADMIN_PORT) not in excluded:
        return (
            f"; under Istio's strict mTLS, add {ADMIN_PORT} to {_ISTIO_EXCLUDED} "
            "in spec.podTemplate.metadata.annotations"
        )
    return ""


def pod_trouble(pod: Child) -> Verdict | None:
    return _claim_unusable(pod) or _unschedulable(pod) or _failing_container(pod)


def _missing_workers(fleet: Fleet) -> Iterator[str]:
    """A StatefulSet tells only in its events that a quota or a webhook refuses its pods."""
    for leader, record in fleet.leaders():
        group, found = leader.child.label(names.POD_GROUP), len(fleet.workers_of(leader))
        if group and leader.child.status.get("podIP") and found < record.engine.nodes - 1:
            yield (
                f"; pod {leader.child.name} has {found} of {record.engine.nodes - 1} worker pods; "
                f"if this lasts, see: kubectl describe statefulset {group}"
            )


def _is_complete(fleet: Fleet, wanted: int) -> bool:
    if fleet.deployment is None:
        return False
    status = fleet.deployment.status
    counts = [status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")]
    return (
        status.get("observedGeneration") == fleet.deployment.manifest["metadata"]["generation"]
        and counts == [wanted] * 3
        and len(fleet.ready_pods) == wanted
    )


def _claim_unusable(pod: Child) -> Verdict | None:
    """The operator may not read claims, so it goes by the scheduler's words. More nodes would not help."""
    words = pod.condition("PodScheduled").get("message", "")
    if missing := re.search(r'persistentvolumeclaim "(.+?)" (not found|is being deleted)', words):
        message = f"pod {pod.name} needs the claim {missing[1]}; create it, or fix its name in the spec"
        return stalled("ClaimNotFound", message)
    if "unbound immediate PersistentVolumeClaims" in words:
        volumes = (volume.get("persistentVolumeClaim") for volume in pod.manifest["spec"]["volumes"])
        claims = " ".join(volume["claimName"] for volume in volumes if volume)
        message = f"a claim of pod {pod.name} has no volume yet; see: kubectl describe pvc {claims}"
        return stalled("ClaimNotBound", message)
    return None


def _unschedulable(pod: Child) -> Verdict | None:
    scheduled = pod.condition("PodScheduled")
    if scheduled.get("reason") != "Unschedulable":
        return None
    return stalled("Unschedulable", f"pod {pod.name} fits no node: {scheduled.get('message')}")


def _room_for(finding: str) -> str:
    """The scheduler lists every node's objection, and most clusters have some node with a taint."""
    if "Insufficient" not in finding and ("untolerated taint" in finding or "affinity/selector" in finding):
        return "check tolerations, nodeSelector and affinity in spec.podTemplate.spec, or add a node"
    return "add capacity, or set rollout.maxSurge: 0 to stop an old pod first"


def _failing_container(pod: Child) -> Verdict | None:
    for container in (*pod.status.get("initContainerStatuses", ()), *pod.status.get("containerStatuses", ())):
        where = f"container {container['name']} of pod {pod.name}"
        state = container.get("state", {})
        if reason := _CANNOT_START.get(state.get("waiting", {}).get("reason")):
            return stalled(reason, f"{where} cannot start: {state['waiting'].get('message', reason)}")
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if ended and ended["exitCode"] != 0 and not container.get("ready"):
            cause = _cause_of_exit(container["name"], ended)
            return stalled("PodCrashing", f"{where} exited with code {ended['exitCode']}: {cause}")
    return None


def _cause_of_exit(container: str, ended: Mapping[str, Any]) -> str:
    if ended.get("reason") == "OOMKilled":
        return f"out of memory; {_MORE_MEMORY.get(container, 'raise its memory limit')}"
    lines: list[str] = ended.get("message", "").strip().splitlines() or ["see its log"]
    # Another of the engine's processes, or its other stream, may get a later line in.
    return next((line[line.index(REFUSAL) :] for line in reversed(lines) if REFUSAL in line), lines[-1])
