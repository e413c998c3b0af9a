"""What the pod knows about itself, shared by the event loop and the watcher's and admin port's threads.

Each attribute has one writer, which replaces it whole, so readers need no lock and never wait for the engine.
"""

import math
import threading
import time
from collections.abc import Callable

from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.contract.engine import CacheStats
from kvscope_runtime.contract.pod import PodReport, Progress
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.access.policy import Policy

WARMING = Progress(state="pending", message="Warming.")
_STALE = "The operator has not confirmed this pod's policy within maxPolicyAge. Check that the operator runs."


class PodState:
    def __init__(self, *, name: str, identity: str) -> None:
        self.name = name
        self.identity = identity
        self.born = time.monotonic()

        self.policy: Policy | None = None
        self.on_policy: Callable[[], object] = lambda: None
        """Called on the watcher's thread after each change."""
        self.bundle_error: str | None = None
        self.problem: str | None = None

        self.started = False
        self.draining_since: float | None = None
        self.engine_alive: Callable[[], bool] = lambda: True
        self.engine_version = ""
        self.stats: CacheStats | None = None
        self.disabled: dict[str, str] = {}
        self.adapters: dict[str, Progress] = {}
        self.warmed: list[tuple[PublicPrefix, Progress]] = []

        self._confirmed = -math.inf
        self._changed = threading.Condition()

    @property
    def enforced(self) -> Policy:
        """For all that runs after the first bundle has arrived."""
        assert self.policy is not None
        return self.policy

    @property
    def serial(self) -> int:
        return self.policy.bundle.serial if self.policy else 0

    def enforce(self, policy: Policy) -> None:
        # Counted from when it was issued: a container that restarts while cut off finds the same old bundle.
        issued = time.monotonic() - max(time.time() - policy.bundle.issued_at, 0)
        with self._changed:
            self._confirmed = max(self._confirmed, issued)
            self.policy = policy
            self._changed.notify_all()
        self.on_policy()

    def confirm(self, newest: int, *, wait: float) -> None:
        """The operator says that `newest` is the current serial."""
        with self._changed:
            if self._changed.wait_for(lambda: self.serial >= newest, wait) and self.serial == newest:
                self._confirmed = time.monotonic()

    def policy_age(self) -> float:
        return time.monotonic() - self._confirmed

    def is_stale(self) -> bool:
        limit = self.policy and self.policy.bundle.max_policy_age
        return self.policy_age() > limit if limit else False

    def require_fresh_policy(self) -> None:
        if self.is_stale():
            raise Refusal(503, "policy_stale", _STALE)

    def is_ready(self) -> bool:
        return self.started and self.draining_since is None and self.engine_alive() and not self.is_stale()

    def public_prefixes(self) -> dict[str, Progress]:
        """Those of the bundle in force. One whose text has just changed is pending, whatever its name was."""
        known = {prefix.name: (prefix, progress) for prefix, progress in self.warmed}
        progress = {}
        for prefix in self.policy.bundle.public_prefixes if self.policy else ():
            was, state = known.get(prefix.name, (None, WARMING))
            progress[prefix.name] = state if was == prefix else WARMING
        return progress

    def report(self) -> PodReport:
        stats = self.stats
        return PodReport(
            serial=self.serial,
            bundle_error=self.bundle_error,
            problem=self.problem or (_STALE if self.is_stale() else None),
            adapters=self.adapters,
            public_prefixes=self.public_prefixes(),
            blocks=stats.blocks if stats else None,
            block_size=stats.block_size if stats else None,
            guarantee_scale=stats.guarantee_scale if stats else 1.0,
            disabled={**self.disabled, **(stats.disabled if stats else {})},
        )
