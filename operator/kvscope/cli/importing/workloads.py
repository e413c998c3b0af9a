"""Finds the servers in a Deployment or any other object that holds a pod, with what surrounds them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from kvscope.api.pod_template import PodSpec
from kvscope.cli.importing import commands
from kvscope.cli.importing.gaps import gap
from kvscope.cli.importing.server import Server
from kvscope.plan.core.world import Manifest

ConfigMaps = Mapping[str, Mapping[str, str]]

_POD_FIELDS = {field.alias for field in PodSpec.model_fields.values()} - {"securityContext"}
_READ = ("name", "image", "command", "args", "env", "envFrom", "resources", "volumeMounts")
# The API server fills these in, so they say nothing of what their author wanted.
_DEFAULTED = (
    *(
        "imagePullPolicy",
        "terminationMessagePath",
        "terminationMessagePolicy",
        "restartPolicy",
        "serviceAccount",
    ),
    *("dnsPolicy=ClusterFirst", "schedulerName=default-scheduler", "terminationGracePeriodSeconds=30"),
)
_REASONS = {
    "initContainers": "the pod fetches its own files; anything else goes in engine.image",
    "securityContext": "pods meet Pod Security `restricted`; podTemplate can set their user",
    "terminationGracePeriodSeconds": "it follows from rollout.drainTimeout",
    **dict.fromkeys(
        ("ports", "startupProbe", "readinessProbe", "livenessProbe", "lifecycle"), "kvscope sets its own"
    ),
}


def in_workload(workload: Manifest, config_maps: ConfigMaps, values: dict[str, str]) -> Iterator[Server]:
    spec = workload.get("spec") or {}
    group = spec.get("leaderWorkerTemplate") or {}
    template = group.get("leaderTemplate") or group.get("workerTemplate") or spec.get("template") or workload
    pod = template.get("spec") or {}
    for container in pod.get("containers") or ():
        server = Server([], image=container.get("image") or "", metadata=workload.get("metadata") or {})
        _read_volumes(server, container, pod, config_maps)
        _read_variables(server, container, config_maps)
        server.env |= values
        command, args = (
            [_expanded(str(word), server) for word in container.get(part) or ()]
            for part in ("command", "args")
        )
        for found in commands.in_container(server, entrypoint=command, args=args):
            found = replace(found, spec={}, notes=list(found.notes))
            _read_pod(found, container, template)
            _read_scale(found, spec)
            yield found


def _expanded(text: str, server: Server) -> str:
    """The kubelet leaves `$(NAME)` as it is when there is no such variable."""

    def value(found: re.Match[str]) -> str:
        known = server.env.get(found[1]) if found[1] else "$"
        return known if isinstance(known, str) else gap(f"${found[1]}") if found[1].isupper() else found[0]

    return re.sub(r"\$\$|\$\((\w+)\)", value, text)


def _read_variables(server: Server, container: Manifest, config_maps: ConfigMaps) -> None:
    for source in container.get("envFrom") or ():
        name = (source.get("configMapRef") or source["secretRef"])["name"]
        if "configMapRef" in source and name in config_maps:
            server.env |= {source.get("prefix", "") + key: str(v) for key, v in config_maps[name].items()}
        else:
            remedy = "give its ConfigMap with -f too" if "configMapRef" in source else "list them with --env"
            server.note("left out", f"envFrom {name}", f"its variables are not known here; {remedy}")
    for variable in container.get("env") or ():
        source = variable.get("valueFrom") or {}
        entry = source.get("configMapKeyRef") or {}
        known = config_maps.get(entry.get("name", ""), {}).get(entry.get("key", ""))
        literal = _expanded(str("" if variable.get("value") is None else variable["value"]), server)
        server.env[variable["name"]] = str(known) if known is not None else source or literal


def _read_volumes(server: Server, container: Manifest, pod: Manifest, config_maps: ConfigMaps) -> None:
    volumes = {volume["name"]: volume for volume in pod.get("volumes") or ()}
    for mount in container.get("volumeMounts") or ():
        place, volume = mount["mountPath"], volumes.get(mount["name"], {})
        server.mounts[place] = {**volume, "subPath": mount.get("subPath") or ""}
        source = volume.get("configMap") or {}
        paths = {item["key"]: item["path"] for item in source.get("items") or ()}
        for key, text in config_maps.get(source.get("name", ""), {}).items():
            path = PurePosixPath(paths.get(key, key))
            if path.is_relative_to(mount.get("subPath") or ""):
                server.files[str(place / path.relative_to(mount.get("subPath") or ""))] = str(text)
        if place.rstrip("/") != "/dev/shm":
            reason = "the engine mounts nothing but its pinned files; storage.claimName keeps downloads"
            server.note("left out", f"the mount at {place}", reason)


def _read_pod(server: Server, container: Manifest, template: Manifest) -> None:
    def stated(part: Manifest) -> Manifest:
        return {k: v for k, v in part.items() if v and k not in _DEFAULTED and f"{k}={v}" not in _DEFAULTED}

    pod = stated(template["spec"])
    pod["containers"] = [other for other in pod["containers"] if other is not container]
    mounted = {mount["name"] for other in pod["containers"] for mount in other.get("volumeMounts") or ()}
    pod["volumes"] = [volume for volume in pod.get("volumes", ()) if volume["name"] in mounted]
    for name in (
        *(k for k in pod if k not in _POD_FIELDS),
        *(k for k in stated(container) if k not in _READ),
    ):
        server.note("left out", name, _REASONS.get(name, "a CacheNamespace has no field for it"))
    for part, reason in {
        "labels": "the old Service would send requests to the new pods at once",
        "annotations": "they may name the old ports",
    }.items():
        if (template.get("metadata") or {}).get(part):
            server.note(
                "left out", f"the pod's {part}", f"{reason}; add those you need to podTemplate.metadata"
            )
    if kept := {name: value for name, value in pod.items() if name in _POD_FIELDS and value}:
        server.spec["podTemplate"] = {"spec": kept}
        if "labelSelector" in str(kept):
            server.note(
                "check", "podTemplate", "a rule selects pods by label; the new ones have other labels"
            )
    resources = stated(container.get("resources") or {})
    if resources.pop("claims", None):
        server.note("left out", "resources.claims", "a CacheNamespace asks for devices in resources.limits")
    server.spec["resources"] = {
        part: {name: str(n) if isinstance(n, float) else n for name, n in amounts.items()}
        for part, amounts in resources.items()
    }


def _read_scale(server: Server, spec: Manifest) -> None:
    if spec.get("replicas") not in (None, 1):
        server.spec["replicas"] = spec["replicas"]
    if (size := (spec.get("leaderWorkerTemplate") or {}).get("size") or 1) > 1:
        server.spec["engine"] = {"nodes": size}
        server.note("left out", "workerTemplate", "every pod of a group is made like its leader")
    strategy = spec.get("strategy") or {}
    surge = {"maxSurge": 0} if strategy.get("type") == "Recreate" else strategy.get("rollingUpdate") or {}
    if rollout := {name: value for name, value in surge.items() if value != "25%"}:
        server.spec["rollout"] = rollout
