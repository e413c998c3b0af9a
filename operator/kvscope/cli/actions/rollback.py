"""Pins a CacheNamespace to a version on record, or takes the pin off, and says what to commit."""

from dataclasses import dataclass

from kvscope.api.cache_namespace import CacheNamespace
from kvscope.cli.actions.requests import is_under_way
from kvscope.cli.cluster.connection import Cluster
from kvscope.cli.cluster.owners import owner_of
from kvscope.cli.cluster.standing import verdict_on, wait_for
from kvscope.cli.errors import NO, CliError
from kvscope.cli.output import Part, abridged, count, line
from kvscope.plan.core.fleet import Fleet, RollHistory
from kvscope.plan.core.verdicts import listing
from kvscope.plan.core.world import Manifest


@dataclass(frozen=True)
class Pinning:
    name: str
    namespace: str
    from_version: int | None
    pinned_version: int | None
    model_revision: str | None
    managed_by: str | None
    commit: Manifest
    """A merge patch for the object's file."""
    confirmed: bool = False
    """Every pod has rolled."""
    message: str = ""

    def advice(self) -> list[Part]:
        who = f"{self.managed_by} manages it, and may undo this. " if self.managed_by else ""
        where = f"in the file of CacheNamespace {self.name}" + ("" if who else ", if you keep one in git")
        if self.pinned_version is None:
            return [f"{who}Remove spec.rollout.pinnedVersion {where}."]
        change = ["spec:", "  rollout:", f"    pinnedVersion: {self.pinned_version}"]
        return [f"{who}Commit this {where}:", *(line("  ", (text, "bold")) for text in change)]


async def choose(
    cluster: Cluster, name: str, *, to: int | None, undo: bool
) -> tuple[CacheNamespace, Pinning]:
    world = await cluster.world("ControllerRevision")
    (cache,) = cluster.caches(world, name)
    history = Fleet(cache, world).history
    if undo and cache.spec.rollout.pinned_version is None:
        raise CliError(f"CacheNamespace {name} is not pinned, so there is nothing to undo", code=NO)
    number = None if undo else _version(cache, history, to)
    revisions = (r.version.model.revision for r in history.records if r.version.number == number)
    return cache, Pinning(
        name=name,
        namespace=cluster.namespace,
        from_version=cache.status.version,
        pinned_version=number,
        model_revision=next(revisions, None),
        managed_by=owner_of(await cluster.manifest("CacheNamespace", name)),
        commit={"spec": {"rollout": {"pinnedVersion": number}}},
    )


def _version(cache: CacheNamespace, history: RollHistory, asked: int | None) -> int:
    """By number and not by time, so that a second rollback goes further back, and not to the bad version."""
    versions = {record.version.number: record.version for record in history.records}
    if asked is not None:
        if asked not in versions:
            known = listing([str(number) for number in sorted(versions)], most=20) or "none"
            raise CliError(
                f"version {asked} of {cache.name} is not on record; choose one of: {known}", code=NO
            )
        return asked
    now = history.current and history.current.version
    earlier = [
        n for n, version in versions.items() if now and n < now.number and version.digest != now.digest
    ]
    if not earlier:
        remedy = "revert the change in its spec; kvscope history lists what is"
        raise CliError(f"no earlier version of {cache.name} is on record; {remedy}", code=NO)
    return max(earlier)


async def pin(cluster: Cluster, cache: CacheNamespace, pinning: Pinning) -> None:
    # With the uid, an object that was made anew since it was read is left alone.
    await cluster.kube.patch(
        cache.kind, cluster.namespace, cache.name, {"metadata": {"uid": cache.uid}, **pinning.commit}
    )


async def outcome(
    cluster: Cluster, cache: CacheNamespace, pinning: Pinning, *, timeout: float
) -> tuple[bool, str]:
    """Whether it is in force, and a sentence that says so."""
    before = verdict_on(cache)
    # The pods of the bad version are the trouble that this cures, and they stay a while.
    old_trouble = (before.reason, before.message) if before.state == "stalled" else None

    def has_settled(now: CacheNamespace) -> bool:
        if now.spec.rollout.pinned_version != pinning.pinned_version:
            who = pinning.managed_by or "someone"
            raise CliError(f"{who} has changed the pin of {cache.name} again; commit it as above", code=NO)
        verdict = verdict_on(now)
        return not is_under_way(now) and (verdict.reason, verdict.message) != old_trouble

    after = await wait_for(cluster, cache, has_settled, timeout=timeout)
    verdict = verdict_on(after)
    done = f"pinned to version {pinning.pinned_version}" if pinning.pinned_version else "no longer pinned"
    if verdict.reason == "AwaitingApproval":
        return False, abridged(f"{done}, which waits for approval: {verdict.message}")
    if verdict.state != "ready":
        raise CliError(
            f"{cache.name} is {done}, but not Ready ({verdict.reason}): {verdict.message}", code=NO
        )
    status = after.status
    pods = count(status.ready_replicas, "pod")
    return True, abridged(f"{done}; {pods} on version {status.version}, at {status.model_revision}")
