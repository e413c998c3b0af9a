"""The pod templates: serving pods, and the Job that fills a shared store before they start."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

from kvscope.api import names
from kvscope.api.base import amount_of, seconds
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.common import ProxyVariable
from kvscope.api.engine import Variable
from kvscope.api.pod_template import VOLUME_PREFIX, Resources
from kvscope.plan.core.stored import RollRecord
from kvscope.plan.core.world import Manifest
from kvscope.plan.rollout import platforms, tiers
from kvscope.plan.rollout.engine import command_line, needed_to_start
from kvscope_runtime.contract import pod
from kvscope_runtime.contract.encoding import short

CLAIMS_DIR = "/kvscope/claims"

# Endpoints take a moment to drop a stopping pod, and it must still accept what is sent meanwhile.
DEREGISTER_SECONDS = 5
_EXIT_SECONDS = 15
_STARTUP_SECONDS = 4 * 3600
_HELPER_RESOURCES = Resources(requests={"cpu": "100m", "memory": "256Mi"})
_ENGINE_DEFAULTS = {
    # Torch asks for the user's name, and the image has no entry for this uid.
    "USER": "kvscope",
    "VLLM_NO_USAGE_STATS": "1",
}
# The engine's processes talk among themselves without authentication; keep that off the pod network.
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# Those of a group must use the pod network. The launcher finds the interface of this address.
_POD_NETWORK = {pod.ENV_POD_ADDRESS: {"fieldRef": {"fieldPath": "status.podIP"}}}


def bundle_name(cache: CacheNamespace, identity: str) -> str:
    """`identity` is a digest or its short form."""
    return f"{cache.name}-bundle-{short(identity)}"


def selector(cache: CacheNamespace) -> dict[str, str]:
    return {names.CACHE_NAMESPACE: cache.name}


def container(
    name: str,
    *,
    image: str,
    command: list[str],
    env: Mapping[str, str | Manifest],
    mounts: Iterable[Manifest],
    resources: Resources | None = None,
) -> Manifest:
    """A container that meets Pod Security `restricted`."""
    return {
        "name": name,
        "image": image,
        "command": command,
        "env": [
            {"name": key, "value": literal(value)}
            if isinstance(value, str)
            else {"name": key, "valueFrom": value}
            for key, value in {"HOME": "/tmp", **env}.items()
        ],
        # Stated, so that one added by hand counts as drift.
        "envFrom": [],
        "volumeMounts": list(mounts),
        "resources": (resources or _HELPER_RESOURCES).declared(),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def variables(declared: Iterable[Variable | ProxyVariable]) -> dict[str, str | Manifest]:
    return {v.name: v.value_from or v.value or "" for v in sorted(declared, key=lambda v: v.name)}


def mount(volume: str, path: str, *, writable: bool = False) -> Manifest:
    return {"name": VOLUME_PREFIX + volume, "mountPath": path, "readOnly": not writable}


def volume(name: str, **source: Manifest) -> Manifest:
    return {"name": VOLUME_PREFIX + name, **source}


def serving_template(cache: CacheNamespace, record: RollRecord, *, assigned_users: bool = False) -> Manifest:
    extra = cache.spec.pod_template.spec.declared()
    sidecars, sidecar_volumes = extra.pop("containers", []), extra.pop("volumes", [])
    metadata = cache.spec.pod_template.metadata
    install = container(
        "runtime",
        image=record.runtime_image,
        command=["python", "-m", pod.INSTALL_MODULE, "/kvscope/runtime"],
        env={},
        mounts=[mount("runtime", "/kvscope/runtime", writable=True)],
        resources=cache.spec.runtime.resources,
    )
    return {
        "metadata": {
            "labels": {
                **metadata.labels,
                **selector(cache),
                names.MANAGED_BY: names.MANAGER,
                names.IDENTITY: short(record.version.digest),
                names.SERVING: "true",
            },
            "annotations": {
                "kubectl.kubernetes.io/default-container": "engine",
                **metadata.annotations,
                **({names.ROLLOUT: record.digest} if record.engine.nodes > 1 else {}),
            },
        },
        "spec": {
            "securityContext": platforms.pod_security(assigned_users=assigned_users),
            **extra,
            "automountServiceAccountToken": False,
            # A Service named vllm would otherwise set VLLM_PORT, outside the identity.
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": DEREGISTER_SECONDS + drain_seconds(cache) + _EXIT_SECONDS,
            "initContainers": [install],
            "containers": [_engine(cache, record), _fetcher(cache, record), *sidecars],
            "volumes": [*_volumes(cache, record), *sidecar_volumes],
        },
    }


def store_template(cache: CacheNamespace, record: RollRecord) -> Manifest:
    """The recorded pod's fetcher alone, on the same nodes but without a GPU."""
    template = copy.deepcopy(record.template)
    spec = template["spec"]
    (fetcher,) = (c for c in spec["containers"] if c["name"] == "fetcher")
    fetcher["command"].append("--once")
    mounted = {m["name"] for m in fetcher["volumeMounts"]}
    own = spec.get("tolerations", [])
    spec |= {
        "tolerations": own + [t for t in platforms.device_tolerations(spec) if t not in own],
        "restartPolicy": "Never",
        "containers": [fetcher],
        "volumes": [v for v in spec["volumes"] if v["name"] in mounted],
    }
    # Rules that spread serving pods could leave the Job no node.
    for key in ("initContainers", "topologySpreadConstraints"):
        spec.pop(key, None)
    for key in ("podAffinity", "podAntiAffinity"):
        spec.get("affinity", {}).pop(key, None)
    labels = {k: v for k, v in template["metadata"]["labels"].items() if not k.startswith(f"{names.GROUP}/")}
    template["metadata"]["labels"] = {**labels, names.JOB: cache.name}
    template["metadata"]["annotations"] |= platforms.JOB_ANNOTATIONS
    template["metadata"]["annotations"].pop("kubectl.kubernetes.io/default-container", None)
    return template


def _engine(cache: CacheNamespace, record: RollRecord) -> Manifest:
    args = [*command_line(record.engine), f"--shutdown-timeout={drain_seconds(cache)}"]
    offload = cache.spec.cache.offload
    needed = (*needed_to_start(record.engine, record.version), *tiers.needed_to_start(offload))
    args += [f"{pod.NEEDS_FLAG}={feature}" for feature in needed]
    if cache.spec.cache.size_per_device is not None:
        args.append(f"--kv-cache-memory-bytes={int(amount_of(cache.spec.cache.size_per_device))}")
    mounts = [
        mount("runtime", "/kvscope/runtime"),
        mount("bundle", "/kvscope/bundle"),
        mount("store", "/kvscope/store"),
        mount("state", "/kvscope/state"),
        mount("engine-tmp", "/tmp", writable=True),
        mount("shm", "/dev/shm", writable=True),
    ]
    if offload.claim_name:
        shared = mount(_claim_volumes(cache, record)[offload.claim_name], tiers.MOUNT_PATH, writable=True)
        mounts.append(shared | {"subPath": tiers.claim_folder(cache)})
    elif offload.disk:
        mounts.append(mount("tier", tiers.MOUNT_PATH, writable=True))
    if cache.spec.service.tls:
        mounts.append(mount("tls", "/kvscope/tls"))
        args += ["--ssl-certfile=/kvscope/tls/tls.crt", "--ssl-keyfile=/kvscope/tls/tls.key"]
        args.append("--enable-ssl-refresh")
    env: dict[str, str | Manifest] = {
        **_ENGINE_DEFAULTS,
        **(_POD_NETWORK if record.engine.nodes > 1 else _LOOPBACK),
        **variables(record.engine.env),
        **_shared_env(),
        **tiers.variables(offload),
        "PYTHONPATH": "/kvscope/runtime",
        "HF_HUB_OFFLINE": "1",
        pod.ENV_IDENTITY: record.version.digest,
    }
    return container(
        "engine",
        image=platforms.qualified(record.engine_image),
        command=["python3", "-m", pod.ENGINE_MODULE],
        env=env,
        mounts=mounts,
        resources=tiers.with_room(cache.spec.resources, offload),
    ) | {
        "args": [literal(arg) for arg in args],
        "ports": [
            {"name": "http", "containerPort": pod.SERVING_PORT},
            {"name": "admin", "containerPort": pod.ADMIN_PORT},
        ],
        "startupProbe": probe(pod.STARTUP_PATH, period=2, failures=_STARTUP_SECONDS // 2),
        "readinessProbe": probe(pod.READY_PATH, period=2, failures=3),
        "livenessProbe": probe(pod.LIVE_PATH, period=10, failures=6),
        "lifecycle": {"preStop": {"sleep": {"seconds": DEREGISTER_SECONDS}}},
    }


def _fetcher(cache: CacheNamespace, record: RollRecord) -> Manifest:
    env = variables(cache.spec.runtime.env) | _shared_env() | {pod.ENV_CLAIMS_DIR: CLAIMS_DIR}
    if record.store_claim:
        env[pod.ENV_STORE_HOLDER] = f"{cache.name}-{short(record.version.digest)}"
    claims = _claim_volumes(cache, record)
    return container(
        "fetcher",
        image=record.runtime_image,
        command=["python", "-m", pod.FETCHER_MODULE],
        env=env,
        mounts=[
            mount("fetch", "/kvscope/bundle"),
            mount("store", "/kvscope/store", writable=True),
            mount("state", "/kvscope/state", writable=True),
            mount("fetcher-tmp", "/tmp", writable=True),
            *(mount(claims[claim], f"{CLAIMS_DIR}/{claim}") for claim in record.version.source_claims),
        ],
        resources=cache.spec.runtime.resources,
    )


def _shared_env() -> dict[str, str | Manifest]:
    return {
        pod.ENV_POD_NAME: {"fieldRef": {"fieldPath": "metadata.name"}},
        pod.ENV_BUNDLE_DIR: "/kvscope/bundle",
        pod.ENV_STORE_DIR: "/kvscope/store",
        pod.ENV_STATE_DIR: "/kvscope/state",
    }


def _claim_volumes(cache: CacheNamespace, record: RollRecord) -> dict[str, str]:
    """One volume for each claim: the kubelet hangs on a pod that names a claim twice."""
    sources = {claim: f"claim-{index}" for index, claim in enumerate(record.version.source_claims)}
    written = ((cache.spec.cache.offload.claim_name, "tier"), (record.store_claim, "store"))
    return sources | {claim: name for claim, name in written if claim}


def _volumes(cache: CacheNamespace, record: RollRecord) -> list[Manifest]:
    def part(key: str) -> Manifest:
        return {"secretName": bundle_name(cache, record.version.digest), "items": [{"key": key, "path": key}]}

    volumes = [
        volume("bundle", secret=part(pod.BUNDLE_KEY)),
        volume("fetch", secret=part(pod.FETCH_KEY)),
        volume("store", persistentVolumeClaim={"claimName": record.store_claim})
        if record.store_claim
        else volume("store", emptyDir={}),
        *(volume(name, emptyDir={}) for name in ("runtime", "state", "engine-tmp", "fetcher-tmp")),
        # Tensor parallelism and the memory tier need more shared memory than a container's 64 MiB.
        volume("shm", emptyDir={"medium": "Memory"}),
        *(
            volume(name, persistentVolumeClaim={"claimName": claim, "readOnly": name != "tier"})
            for claim, name in _claim_volumes(cache, record).items()
            if name != "store"
        ),
    ]
    if (offload := cache.spec.cache.offload).disk and not offload.claim_name:
        volumes.append(volume("tier", emptyDir=tiers.scratch(offload)))
    if tls := cache.spec.service.tls:
        volumes.append(volume("tls", secret={"secretName": tls.secret_ref.name}))
    return volumes


def probe(path: str, *, period: int, failures: int) -> dict[str, Any]:
    return {
        "httpGet": {"path": path, "port": pod.ADMIN_PORT},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def drain_seconds(cache: CacheNamespace) -> int:
    return math.ceil(seconds(cache.spec.rollout.drain_timeout))


def literal(text: str) -> str:
    """The kubelet would replace $(NAME) with a variable that the identity does not cover."""
    return text.replace("$", "$$")
