"""The Kubernetes objects that run a CacheNamespace."""

import base64
import math

from kvscope.api import names
from kvscope.api.base import seconds
from kvscope.api.cache_namespace import ZERO, CacheNamespace
from kvscope.plan.core.stored import RollRecord
from kvscope.plan.core.world import Child, Manifest
from kvscope.plan.core.writes import child_manifest
from kvscope.plan.rollout.pods import bundle_name, selector, store_template
from kvscope_runtime.contract.encoding import short
from kvscope_runtime.contract.pod import SERVING_PORT


def deployment(cache: CacheNamespace, record: RollRecord) -> Manifest:
    rollout = cache.spec.rollout
    unavailable = (
        int(rollout.max_surge in ZERO) if rollout.max_unavailable is None else rollout.max_unavailable
    )
    return child_manifest(
        cache,
        "apps/v1",
        "Deployment",
        cache.name,
        annotations={names.ROLLOUT: record.digest},
        spec={
            "replicas": cache.spec.replicas,
            "selector": {"matchLabels": selector(cache)},
            "strategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxSurge": rollout.max_surge, "maxUnavailable": unavailable},
            },
            "progressDeadlineSeconds": math.ceil(seconds(rollout.progress_deadline)),
            "revisionHistoryLimit": 2,
            "template": record.template,
        },
    )


def services(cache: CacheNamespace, *, front: dict[str, str] | None = None) -> list[Manifest]:
    """The Service for callers, which leads to the pods with the labels `front`, and a headless one."""
    service = cache.spec.service
    return [
        child_manifest(
            cache,
            "v1",
            "Service",
            cache.name,
            labels=service.labels,
            annotations=service.annotations,
            spec={
                "type": service.type,
                "selector": front or _serving(cache),
                "ports": _ports(cache, service.port),
            },
        ),
        pod_service(cache, headless_name(cache), clusterIP="None"),
    ]


def pod_service(cache: CacheNamespace, name: str, **spec: str) -> Manifest:
    """One that always leads straight to the serving pods."""
    ports = _ports(cache, SERVING_PORT)
    return child_manifest(
        cache, "v1", "Service", name, spec={**spec, "selector": _serving(cache), "ports": ports}
    )


def headless_name(cache: CacheNamespace) -> str:
    return f"{cache.name}-headless"


def _serving(cache: CacheNamespace) -> dict[str, str]:
    return {**selector(cache), names.SERVING: "true"}


def _ports(cache: CacheNamespace, port: int) -> list[Manifest]:
    """No Service offers the admin port."""
    return [{"name": _scheme(cache), "port": port, "targetPort": SERVING_PORT, "protocol": "TCP"}]


def endpoint(cache: CacheNamespace) -> str:
    return f"{_scheme(cache)}://{cache.name}.{cache.metadata.namespace}.svc:{cache.spec.service.port}"


def disruption_budget(cache: CacheNamespace, name: str, labels: dict[str, str]) -> Manifest:
    return child_manifest(
        cache,
        "policy/v1",
        "PodDisruptionBudget",
        name,
        spec={
            "selector": {"matchLabels": labels},
            "maxUnavailable": 1,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    )


def controller_revision(cache: CacheNamespace, record: RollRecord, *, sequence: int) -> Manifest:
    return child_manifest(
        cache,
        "apps/v1",
        "ControllerRevision",
        f"{cache.name}-{sequence}",
        labels={names.IDENTITY: short(record.version.digest)},
        annotations={"kubernetes.io/change-cause": f"version {record.version.number}: {record.cause}"},
        revision=sequence,
        data=record.dump(),
    )


def bundle_secret(
    cache: CacheNamespace, identity: str, data: dict[str, bytes], existing: Child | None
) -> Manifest:
    manifest = child_manifest(
        cache,
        "v1",
        "Secret",
        bundle_name(cache, identity),
        labels={names.IDENTITY: identity, names.WATCH: names.WATCH_BUNDLE},
        data={key: base64.b64encode(value).decode() for key, value in data.items()},
    )
    if existing:
        # Epochs follow from the bundle that was read, so the write must fail if another came between.
        manifest["metadata"]["resourceVersion"] = existing.manifest["metadata"]["resourceVersion"]
    return manifest


def store_job(cache: CacheNamespace, record: RollRecord, *, sequence: int) -> Manifest:
    return child_manifest(
        cache,
        "batch/v1",
        "Job",
        f"{cache.name}-store-{sequence}",
        # A Job that has failed for good expires, and is then made anew.
        spec={"backoffLimit": 4, "ttlSecondsAfterFinished": 300, "template": store_template(cache, record)},
    )


def _scheme(cache: CacheNamespace) -> str:
    return "https" if cache.spec.service.tls else "http"
