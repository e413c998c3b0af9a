"""What exists of one CacheNamespace: its children, and its pods with what they last reported."""

from dataclasses import dataclass
from functools import cached_property

from kvscope.api import names
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.plan.core.stored import BundleSet, RollRecord
from kvscope.plan.core.world import Child, Contact, World
from kvscope_runtime.contract.pod import PodReport

_ENDED = ("Failed", "Succeeded")
_OF_OTHERS = ("Pod", "StatefulSet", "NetworkPolicy")
"""Their owner is never the CacheNamespace."""


@dataclass(frozen=True)
class ServingPod:
    child: Child
    contact: Contact | None

    @property
    def identity(self) -> str:
        """In its short form, as are the keys of `Fleet.secrets`."""
        return self.child.label(names.IDENTITY) or ""

    @property
    def ready(self) -> bool:
        return self.child.ready

    @property
    def report(self) -> PodReport | None:
        return self.contact.report if self.contact else None


@dataclass(frozen=True)
class RollHistory:
    revisions: list[Child]
    """The CacheNamespace's ControllerRevisions, newest first."""

    @property
    def records(self) -> list[RollRecord]:
        return [revision.record for revision in self.revisions if revision.record]

    @property
    def current(self) -> RollRecord | None:
        return self.revisions[0].record if self.revisions else None

    @property
    def sequence(self) -> int:
        return int(self.revisions[0].manifest["revision"]) if self.revisions else 0


class Fleet:
    def __init__(self, cache: CacheNamespace, world: World) -> None:
        children = world.children.get(cache.name, [])
        # What kvscope made for this name has no owner after a restore from a backup, or an orphaning delete.
        self.orphans = [child for child in children if not child.owners and child.kind not in _OF_OTHERS]
        if cache.metadata.deletion_timestamp:
            self.orphans = []
        self.owned = [child for child in children if cache.uid in child.owners] + self.orphans
        pods = [child for child in children if child.kind == "Pod"]
        self.store_pods = [pod for pod in pods if pod.label(names.JOB)]
        self.router_pods = [
            pod for pod in pods if pod.label(names.ROUTER) and pod.status.get("phase") not in _ENDED
        ]
        self.all_pods = [
            ServingPod(pod, world.contacts.get(pod.uid))
            for pod in pods
            if pod.label(names.IDENTITY) and pod.status.get("phase") not in _ENDED
        ]
        self.pods = [pod for pod in self.all_pods if not pod.child.label(names.WORKER)]
        """One for each engine: of a group, its leader."""
        self.workers = [pod for pod in self.all_pods if pod.child.label(names.WORKER)]
        self.ready_pods = [pod for pod in self.pods if pod.ready]
        self.history = RollHistory(
            sorted(self.all("ControllerRevision"), key=lambda c: -c.manifest["revision"])
        )
        self.secrets = {child.label(names.IDENTITY) or "": child for child in self.all("Secret")}
        self.deployment = self.get("Deployment", cache.name)
        self.rollout = self.deployment.annotation(names.ROLLOUT) if self.deployment else None
        self.deployed = next(
            (record for record in self.history.records if record.digest == self.rollout), None
        )

    def all(self, kind: str) -> list[Child]:
        return [child for child in self.owned if child.kind == kind]

    def get(self, kind: str, name: str) -> Child | None:
        return next((child for child in self.all(kind) if child.name == name), None)

    def leaders(self) -> list[tuple[ServingPod, RollRecord]]:
        """Each with the record that it was made from."""
        records = {record.digest: record for record in self.history.records[::-1] if record.engine.nodes > 1}
        made_from = ((pod, pod.child.annotation(names.ROLLOUT)) for pod in self.pods)
        return [(pod, records[digest]) for pod, digest in made_from if digest in records]

    def workers_of(self, leader: ServingPod) -> list[ServingPod]:
        group = leader.child.label(names.POD_GROUP)
        return [pod for pod in self.workers if pod.child.label(names.POD_GROUP) == group]

    def stored(self, identity: str) -> BundleSet | None:
        secret = self.secrets.get(identity)
        return secret.bundles if secret else None

    def is_current(self, pod: ServingPod) -> bool:
        """Whether its last report was on the bundle that is stored for it."""
        stored = self.stored(pod.identity)
        return bool(stored and pod.report and pod.report.serial == stored.bundle.serial)

    @cached_property
    def newest(self) -> BundleSet | None:
        """The last bundle that was written, which holds the epochs and adapter revisions in force."""
        stored = (secret.bundles for secret in self.secrets.values() if secret.bundles)
        return max(stored, key=lambda bundles: bundles.bundle.serial, default=None)

    @cached_property
    def running(self) -> set[str]:
        """The identities that have pods or are about to."""
        identities = {pod.identity for pod in self.all_pods}
        if self.deployment:
            labels = self.deployment.manifest["spec"]["template"]["metadata"]["labels"]
            identities.add(labels.get(names.IDENTITY, ""))
        return identities

    @property
    def rewound(self) -> bool:
        """A pod enforces a bundle newer than the stored one, as after a restore of etcd."""
        return any(
            pod.report and (stored := self.stored(pod.identity)) and pod.report.serial > stored.bundle.serial
            for pod in self.pods
        )
