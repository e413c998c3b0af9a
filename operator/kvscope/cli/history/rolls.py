"""Each recorded roll of a CacheNamespace, and why it happened."""

from dataclasses import dataclass
from typing import Any

from kvscope.api.cache_namespace import CacheNamespace
from kvscope.cli.output import Part, abridged, age, line, table
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.world import World
from kvscope_runtime.contract.encoding import short


@dataclass(frozen=True)
class RollView:
    version: int
    time: str
    cause: str
    restart: bool
    """Pods were replaced within one version."""
    current: bool
    pods: int
    """Those that still run this identity, counted at its latest roll."""
    identity: str
    model_revision: str
    engine_image: str
    inputs: dict[str, str]


@dataclass(frozen=True)
class HistoryView:
    name: str
    rolls: list[RollView]
    """The oldest first."""
    pending: dict[str, Any] | None
    pinned_version: int | None


def history_of(cache: CacheNamespace, world: World) -> HistoryView:
    fleet = Fleet(cache, world)
    recorded = [(child, child.record) for child in reversed(fleet.history.revisions) if child.record]
    latest = {record.version.digest: record for _, record in recorded}
    rolls: list[RollView] = []
    for child, record in recorded:
        version = record.version
        running = [pod for pod in fleet.pods if pod.identity == short(version.digest)]
        roll = RollView(
            version=version.number,
            time=child.manifest["metadata"]["creationTimestamp"],
            cause=record.cause,
            restart=bool(rolls) and rolls[-1].version == version.number,
            current=record is fleet.history.current,
            pods=len(running) if latest[version.digest] is record else 0,
            identity=version.digest,
            model_revision=version.model.revision,
            engine_image=record.engine_image,
            inputs=version.identity,
        )
        rolls.append(roll)
    pending = cache.status.pending.dump() if cache.status.pending else None
    return HistoryView(cache.name, rolls, pending, cache.spec.rollout.pinned_version)


def draw(history: HistoryView) -> list[Part]:
    rows: list[list[Part]] = [
        [
            (f"{roll.version} (current)", "green") if roll.current else str(roll.version),
            age(roll.time),
            str(roll.pods),
            abridged(roll.model_revision),
            short(roll.identity),
            ("restart: " if roll.restart else "") + abridged(roll.cause),
        ]
        for roll in history.rolls
    ]
    header = ("VERSION", "AGE", "PODS", "MODEL", "IDENTITY", "WHY")
    waiting = history.pending["changes"] if history.pending else ()
    pin = f"  pinned to version {history.pinned_version}" if history.pinned_version else ""
    return [
        line("CacheNamespace ", (history.name, "bold"), (pin, "yellow")),
        *(table(header, rows) if rows else ["No version yet; kvscope status says what it waits for."]),
        *(line(("Waits for approval: ", "yellow"), abridged(change)) for change in waiting),
    ]
