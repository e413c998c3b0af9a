"""What the pod knows about itself, shared by the event loop and the watcher's and admin port's threads.

It comes in pieces. Each is written by the one module that its docstring names, which replaces values whole,
so readers need no lock and never wait for the engine.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvscope_runtime.contract import features
from kvscope_runtime.contract.bundle import AdapterRevision, PublicPrefix
from kvscope_runtime.contract.engine import CacheStats
from kvscope_runtime.contract.pod import PodReport, Progress
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.access.policy import Policy

WARMING = Progress(state="pending", message="Warming.")
STALE = "The operator has not confirmed this pod's policy within maxPolicyAge. Check that the operator runs."


class HeldPolicy:
    """Written by `sync.watcher`."""

    def __init__(self) -> None:
        self.current: Policy | None = None
        self.error: str | None = None
        """Why a newer bundle was not taken."""
        self._confirmed = -math.inf
        self._changed = threading.Condition()
        self._listener: Callable[[], object] = lambda: None

    @property
    def serial(self) -> int:
        return self.current.bundle.serial if self.current else 0

    def enforce(self, policy: Policy) -> None:
        # Counted from when it was issued: a container that restarts while cut off finds the same old bundle.
        issued = time.monotonic() - max(time.time() - policy.bundle.issued_at, 0)
        with self._changed:
            self._confirmed = max(self._confirmed, issued)
            self.current = policy
            self._changed.notify_all()
        self._listener()

    @contextmanager
    def telling(self, listener: Callable[[], object]) -> Iterator[None]:
        """`listener` is called on the watcher's thread after each change."""
        before, self._listener = self._listener, listener
        try:
            yield
        finally:
            self._listener = before

    def confirm(self, newest: int, *, wait: float) -> None:
        """The operator says that `newest` is the current serial."""
        with self._changed:
            if self._changed.wait_for(lambda: self.serial >= newest, wait) and self.serial == newest:
                self._confirmed = time.monotonic()

    def age(self) -> float:
        return time.monotonic() - self._confirmed

    def is_stale(self) -> bool:
        limit = self.current and self.current.bundle.max_policy_age
        return self.age() > limit if limit else False


@dataclass
class Startup:
    """Written by `lifecycle.startup`."""

    problem: str | None = None


@dataclass
class Abilities:
    """Written by `lifecycle.selftest`."""

    engine_version: str = ""
    disabled: Mapping[str, str] = field(default_factory=dict)
    """Features that are off, each with the reason."""
    missing_hooks: tuple[str, ...] = ()
    unreviewed: str | None = None


@dataclass
class Life:
    """Written by `lifecycle.life`."""

    started: bool = False
    withdrawn: bool = False
    """Not Ready for the sake of its group, though it still takes requests."""
    leader_ready: bool = True
    draining_since: float | None = None
    engine_alive: Callable[[], bool] = lambda: True


@dataclass
class OpenCalls:
    """Written by `http.middleware`."""

    calls: set[Call] = field(default_factory=set)


@dataclass
class CacheFigures:
    """Written by `sync.cache_sync`."""

    stats: CacheStats | None = None
    # These start at zero, or a dashboard would miss their first increase.
    rotations: dict[str, int] = field(default_factory=lambda: {"epoch": 0, "schedule": 0})


@dataclass
class Erased:
    """Written by `sync.erasure`."""

    serial: int | None = None
    """None until the pod is about to serve, and so holds nobody's state."""


@dataclass
class LoadedAdapters:
    """Written by `sync.adapters`."""

    progress: dict[str, Progress] = field(default_factory=dict)
    """By content digest."""
    serving: Mapping[str, AdapterRevision] = field(default_factory=dict)
    """By the Adapter's name."""
    swaps: int = 0
    tickets: dict[str, int] = field(default_factory=dict)
    """The revisions that worker pods must hold. One that is dropped and asked for again gets a new number."""


@dataclass
class Membership:
    """Written by `group.leader`."""

    workers: Mapping[str, Mapping[int, Progress]] = field(default_factory=dict)
    """By the name of each worker pod, its answers to `LoadedAdapters.tickets`."""


@dataclass
class WarmedPrefixes:
    """Written by `sync.public`."""

    progress: list[tuple[PublicPrefix, Progress]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class PodState:
    name: str
    identity: str
    has_disk: bool = False
    born: float = field(default_factory=time.monotonic)

    policy: HeldPolicy = field(default_factory=HeldPolicy)
    startup: Startup = field(default_factory=Startup)
    abilities: Abilities = field(default_factory=Abilities)
    life: Life = field(default_factory=Life)
    traffic: OpenCalls = field(default_factory=OpenCalls)
    cache: CacheFigures = field(default_factory=CacheFigures)
    erasure: Erased = field(default_factory=Erased)
    adapters: LoadedAdapters = field(default_factory=LoadedAdapters)
    prefixes: WarmedPrefixes = field(default_factory=WarmedPrefixes)
    group: Membership = field(default_factory=Membership)

    @property
    def enforced(self) -> Policy:
        """For all that runs after the first bundle has arrived."""
        assert self.policy.current is not None
        return self.policy.current

    def is_ready(self) -> bool:
        life = self.life
        return (
            life.started
            and life.leader_ready
            and not life.withdrawn
            and life.draining_since is None
            and life.engine_alive()
            and not self.policy.is_stale()
        )

    def public_prefixes(self) -> dict[str, Progress]:
        """Those of the bundle in force. One whose text has just changed is pending, whatever its name was."""
        known = {prefix.name: (prefix, progress) for prefix, progress in self.prefixes.progress}
        progress = {}
        for prefix in self.enforced.bundle.public_prefixes if self.policy.current else ():
            was, state = known.get(prefix.name, (None, WARMING))
            progress[prefix.name] = state if was == prefix else WARMING
        return progress

    def disabled(self) -> dict[str, str]:
        return {**self.abilities.disabled, **(self.cache.stats.disabled if self.cache.stats else {})}

    def erased_serial(self) -> int | None:
        serial = self.policy.serial  # Read first, so that it is no newer than the first that is served.
        if features.ERASURE in self.disabled():
            return None
        return serial if self.erasure.serial is None else self.erasure.serial

    def report(self) -> PodReport:
        stats = self.cache.stats
        pool = stats and min(stats.ranks or (stats,), key=lambda rank: rank.blocks)
        return PodReport(
            serial=self.policy.serial,
            bundle_error=self.policy.error,
            problem=self.startup.problem or (STALE if self.policy.is_stale() else None),
            adapters=self.adapters.progress,
            overflowed=tuple(sorted(stats.overflows)) if stats else (),
            erased=self.erased_serial(),
            public_prefixes=self.public_prefixes(),
            blocks=pool.blocks if pool else None,
            block_size=stats.block_size if stats else None,
            most_tokens=pool.most_tokens if pool else None,
            tier_blocks={name: tier.blocks for name, tier in pool.tiers.items()} if pool else {},
            key_misses=self.policy.current.key_misses() if self.policy.current else {},
            guarantee_scale=stats.guarantee_scale if stats else 1.0,
            features=features.ALL,
            disabled=self.disabled(),
            missing_hooks=self.abilities.missing_hooks,
            unreviewed=self.abilities.unreviewed,
        )
