"""What the files are compared with: a live namespace, or the files that were applied before."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from kvscope.api import names
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.kinds import KINDS
from kvscope.cli.cluster.connection import Cluster
from kvscope.cli.diff.answers import UNKNOWN_IMAGE, made_up
from kvscope.cli.diff.forecast import forecast
from kvscope.cli.diff.overlay import of_kind, secrets_used, stand_in_for_secrets
from kvscope.cli.errors import CliError
from kvscope.cli.files.validation import Declared, is_watched
from kvscope.controllers import gather
from kvscope.controllers.kube import ApiError, path_of
from kvscope.plan.core.verdicts import timestamp
from kvscope.plan.core.world import Child, Defaults, Manifest, World
from kvscope_runtime.contract.encoding import short


@dataclass(frozen=True)
class Live:
    cluster: Cluster
    is_whole = True

    async def read(self) -> tuple[World, bool]:
        cluster = self.cluster
        world = await cluster.world(
            "Pod", "ControllerRevision", "Deployment", collections=[gather.CONFIG_MAPS]
        )
        if world.unreadable:
            broken = world.unreadable[0]
            raise CliError(f"cannot read {broken.resource.name} ({broken.error}); use the operator's release")
        try:
            found = await cluster.list("Secret", selector=gather.SECRETS.selector)
        except ApiError as error:
            if error.status != 403:
                raise
            return world, False
        world.secrets = {item["metadata"]["name"]: gather.decode_entries(item) for item in found}
        return world, True

    async def list(self, kind: str, selector: str = "") -> dict[str, Manifest]:
        path = path_of(kind, self.cluster.namespace)
        page = await self.cluster.kube.json("GET", path, query={"labelSelector": selector})
        return {item["metadata"]["name"]: item for item in page["items"]}

    async def get(self, kind: str, name: str) -> Manifest | None:
        return await self.cluster.kube.get(kind, self.cluster.namespace, name)


class Earlier:
    """A namespace as it would stand some time after these files were applied, with made-up content."""

    is_whole = False

    def __init__(self, namespace: str, objects: Sequence[Declared]) -> None:
        self._namespace, self._now = namespace, time.time()
        self._stored = {(d.kind, d.name): self._as_stored(d) for d in objects if "sops" not in d.manifest}

    def _as_stored(self, declared: Declared) -> Manifest:
        given = declared.manifest["metadata"]
        metadata = {
            "name": declared.name,
            "namespace": self._namespace,
            "uid": f"{declared.kind}/{declared.name}",
            "creationTimestamp": timestamp(self._now),
            "labels": given.get("labels", {}),
            "annotations": {
                **given.get("annotations", {}),
                names.LAST_APPLIED: json.dumps(declared.manifest, default=str),
            },
        }
        return {**declared.manifest, "metadata": metadata}

    async def list(self, kind: str, selector: str = "") -> dict[str, Manifest]:
        found = ((name, manifest) for (of, name), manifest in self._stored.items() if of == kind)
        return {name: manifest for name, manifest in found if not selector or is_watched(manifest)}

    async def get(self, kind: str, name: str) -> Manifest | None:
        return self._stored.get((kind, name))

    async def read(self) -> tuple[World, bool]:
        world = World(
            namespace=self._namespace,
            now=self._now,
            defaults=Defaults(UNKNOWN_IMAGE.replace("0", "1"), UNKNOWN_IMAGE),
            root_key=secrets.token_bytes(32),
            draw=partial(secrets.token_hex, 8),
        )
        for kind in KINDS:
            of_kind(world, kind).update(
                {n: gather.decode_resource(m) for n, m in (await self.list(kind)).items()}
            )
        world.secrets, world.config_maps = [
            {name: gather.decode_entries(manifest) for name, manifest in (await self.list(*each)).items()}
            for each in (gather.SECRETS, gather.CONFIG_MAPS)
        ]
        for resource in (await _settled(world)).resources():
            self._stored[resource.kind, resource.name]["status"] = resource.status.dump()
        return world, True


async def _settled(world: World) -> World:
    caches = {name: _before_its_pin(cache) for name, cache in world.caches.items()}
    start = replace(world, caches=caches, secrets=dict(world.secrets), asked={})
    stand_in_for_secrets(start, secrets_used(start) - start.secrets.keys())
    plan = (await forecast(start, made_up)).final
    statuses = {resource.uid: status for resource, status in plan.statuses()}
    for planned in plan.world.resources():
        resources = of_kind(world, planned.kind)
        status = statuses.get(planned.uid, planned.status)
        resources[planned.name] = resources[planned.name].model_copy(update={"status": status})
    world.children = {
        name: [*serving.fleet.history.revisions, *_pods(serving.cache, serving.version.digest)]
        for name, serving in plan.servings.items()
        if serving.version
    }
    return world


def _before_its_pin(cache: CacheNamespace) -> CacheNamespace:
    """So that the version which the files describe gets the pin's number."""
    if (number := cache.spec.rollout.pinned_version) is None:
        return cache
    spec = cache.spec.model_copy(
        update={"rollout": cache.spec.rollout.model_copy(update={"pinned_version": None})}
    )
    return cache.model_copy(
        update={"spec": spec, "status": cache.status.model_copy(update={"version": number - 1})}
    )


def _pods(cache: CacheNamespace, identity: str) -> list[Child]:
    labels = {names.CACHE_NAMESPACE: cache.name, names.IDENTITY: short(identity)}
    metadata = {
        "labels": labels,
        "creationTimestamp": cache.metadata.creation_timestamp,
        "resourceVersion": "1",
    }
    pods = (f"{cache.name}-{n}" for n in range(cache.spec.replicas * cache.spec.engine.nodes))
    return [
        Child({"kind": "Pod", "metadata": {**metadata, "name": name, "uid": name}, "spec": {}})
        for name in pods
    ]
