"""What the operator concluded about an object, and the one function that turns that into conditions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from kvscope.api.common import Condition, Enforcement, Resource

_MESSAGE_LIMIT = 2000


@dataclass(frozen=True)
class Verdict:
    """Typed by remedy: nothing is needed, time is, or a person is."""

    state: Literal["ready", "waiting", "stalled"]
    reason: str
    message: str


def ready(reason: str, message: str) -> Verdict:
    return Verdict("ready", reason, message)


def waiting(reason: str, message: str) -> Verdict:
    return Verdict("waiting", reason, message)


def stalled(reason: str, message: str) -> Verdict:
    return Verdict("stalled", reason, message)


@dataclass(frozen=True)
class Caution:
    """A condition that is present while it is true, and does not decide Ready."""

    type: str
    reason: str
    message: str


class Blocked(Exception):
    """Ends one step of planning with the verdict that says why."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.verdict = verdict


def summarise(
    resource: Resource, verdict: Verdict, *, now: float, cautions: Iterable[Caution] = ()
) -> dict[str, Any]:
    """The status fields that all five kinds share."""
    facts = [("Ready", verdict.state == "ready", verdict.reason, verdict.message)]
    if verdict.state != "ready":
        kind = "Stalled" if verdict.state == "stalled" else "Reconciling"
        facts.append((kind, True, verdict.reason, verdict.message))
    first_of_each = {caution.type: caution for caution in reversed(list(cautions))}
    facts += [(c.type, True, c.reason, c.message) for _, c in sorted(first_of_each.items())]

    conditions = []
    for kind, holds, reason, message in facts:
        status: Literal["True", "False"] = "True" if holds else "False"
        before = resource.status.condition(kind)
        conditions.append(
            Condition(
                type=kind,
                status=status,
                reason=reason,
                # A source's words may hold half a surrogate pair, which no API server stores.
                message=message[:_MESSAGE_LIMIT].encode(errors="replace").decode(),
                last_transition_time=(
                    before.last_transition_time if before and before.status == status else timestamp(now)
                ),
                observed_generation=resource.metadata.generation,
            )
        )
    return {"observed_generation": resource.metadata.generation, "conditions": tuple(conditions)}


def enforcement(
    before: Enforcement | None, digest: str, *, confirmed: bool, now: float
) -> Enforcement | None:
    """What pods once confirmed stays confirmed, so another object's change does not touch this status."""
    if before and before.digest == digest:
        return before
    return Enforcement(digest=digest, at=timestamp(now)) if confirmed else None


def timestamp(now: float) -> str:
    return datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def listing(items: Sequence[str], *, most: int = 5) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest
