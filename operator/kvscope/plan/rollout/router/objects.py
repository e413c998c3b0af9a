"""The Kubernetes objects that run a router."""

from importlib.resources import files

from kvscope.api import names
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.pod_template import Resources
from kvscope.plan.core.world import Defaults, Manifest
from kvscope.plan.core.writes import child_manifest
from kvscope.plan.rollout import platforms, pods, workload
from kvscope_runtime.contract import pod
from kvscope_runtime.contract.encoding import digest_of, short

REPLICAS = 2
FILES = {entry.name: entry.read_text() for entry in (files(__package__) / "files").iterdir()}
"""They travel as annotations of the pod, so no pod ever runs half of one release and half of another."""

_FOLDER = "/kvscope/router"
_RESOURCES = Resources(requests={"cpu": "200m", "memory": "256Mi"})


def name_of(cache: CacheNamespace) -> str:
    return f"{cache.name}-haproxy"


def direct_name(cache: CacheNamespace) -> str:
    """The Service that leads past the router."""
    return f"{cache.name}-direct"


def selector(cache: CacheNamespace) -> dict[str, str]:
    return {names.ROUTER: cache.name}


def companions(cache: CacheNamespace) -> list[Manifest]:
    return [
        workload.pod_service(cache, direct_name(cache)),
        workload.disruption_budget(cache, name_of(cache), selector(cache)),
    ]


def deployment(cache: CacheNamespace, defaults: Defaults, *, rollout: str | None) -> Manifest:
    """Its annotation changes with the spec and with `rollout`, the serving pods' own, but with no upgrade."""
    return child_manifest(
        cache,
        "apps/v1",
        "Deployment",
        name_of(cache),
        labels=selector(cache),
        annotations={names.ROLLOUT: short(digest_of([rollout, *asked(cache)]))},
        spec={
            "replicas": REPLICAS,
            "selector": {"matchLabels": selector(cache)},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "revisionHistoryLimit": 2,
            "template": _template(cache, defaults),
        },
    )


def asked(cache: CacheNamespace) -> tuple[object, ...]:
    """All of the spec that reaches the router's pods."""
    spec = cache.spec
    tls, drain = spec.service.tls and spec.service.tls.declared(), spec.rollout.drain_timeout
    return spec.routing.declared(), tls, drain, _gateway_headers(cache), _pull_secrets(cache)


def variables(cache: CacheNamespace) -> dict[str, str | Manifest]:
    namespace = cache.metadata.namespace
    return {
        "KVSCOPE_ROUTER_DIR": _FOLDER,
        "KVSCOPE_POD_ADDRESS": {"fieldRef": {"fieldPath": "status.podIP"}},
        "KVSCOPE_PODS": f"{workload.headless_name(cache)}.{namespace}",
        "KVSCOPE_SERVICE": f"{direct_name(cache)}.{namespace}",
        "KVSCOPE_GATEWAY_HEADERS": _gateway_headers(cache),
        **({"KVSCOPE_TLS_DIR": "/kvscope/tls"} if cache.spec.service.tls else {}),
    }


def _template(cache: CacheNamespace, defaults: Defaults) -> Manifest:
    extra = cache.spec.routing.pod_template
    apart = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": selector(cache)},
    }
    return {
        "metadata": {
            "labels": {**extra.metadata.labels, **selector(cache), names.MANAGED_BY: names.MANAGER},
            "annotations": {**extra.metadata.annotations, **{_key(n): text for n, text in FILES.items()}},
        },
        "spec": {
            **extra.spec.declared(),
            "imagePullSecrets": _pull_secrets(cache),
            "securityContext": platforms.pod_security(assigned_users=defaults.assigned_users),
            "topologySpreadConstraints": [apart],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": _grace(cache),
            "containers": [_container(cache, defaults)],
            "volumes": _volumes(cache),
        },
    }


def _container(cache: CacheNamespace, defaults: Defaults) -> Manifest:
    routing = cache.spec.routing
    mounts = [pods.mount("router", _FOLDER), pods.mount("tmp", "/tmp", writable=True)]
    return pods.container(
        "router",
        image=platforms.qualified(routing.image or defaults.router_image),
        command=["sh", f"{_FOLDER}/start.sh"],
        env=variables(cache),
        mounts=mounts + ([pods.mount("tls", "/kvscope/tls")] if cache.spec.service.tls else []),
        resources=routing.resources or _RESOURCES,
    ) | {
        "ports": [
            {"name": "http", "containerPort": pod.SERVING_PORT},
            {"name": "metrics", "containerPort": pod.ADMIN_PORT},
        ],
        "readinessProbe": pods.probe(pod.READY_PATH, period=2, failures=3),
        "livenessProbe": pods.probe(pod.LIVE_PATH, period=10, failures=6),
        "lifecycle": {"preStop": {"sleep": {"seconds": pods.DEREGISTER_SECONDS}}},
    }


def _volumes(cache: CacheNamespace) -> list[Manifest]:
    keys = {name: _key(name) for name in sorted(FILES)} | {"barred": names.BARRED}
    items = [{"path": n, "fieldRef": {"fieldPath": f"metadata.annotations['{k}']"}} for n, k in keys.items()]
    volumes = [pods.volume("router", downwardAPI={"items": items}), pods.volume("tmp", emptyDir={})]
    if tls := cache.spec.service.tls:
        volumes.append(pods.volume("tls", secret={"secretName": tls.secret_ref.name}))
    return volumes


def _key(file_name: str) -> str:
    return f"{names.GROUP}/{file_name}"


def _gateway_headers(cache: CacheNamespace) -> str:
    headers = (name for each in cache.spec.gateways for name in (each.tenant_header, each.principal_header))
    return " ".join(sorted({name.lower() for name in headers if name}))


def _pull_secrets(cache: CacheNamespace) -> list[Manifest]:
    own, inherited = cache.spec.routing.pod_template.spec, cache.spec.pod_template.spec
    return [{"name": ref.name} for ref in own.image_pull_secrets or inherited.image_pull_secrets]


def _grace(cache: CacheNamespace) -> int:
    return pods.DEREGISTER_SECONDS + pods.drain_seconds(cache)
