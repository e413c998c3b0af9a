"""Tells the scheduler which scopes, adapter revisions and public prefixes are current, and reads its figures.

Isolation does not wait for this: the gate changes salts by itself. This purges what no salt can reach.
"""

import asyncio
import math
import time

from kvscope_runtime.contract.bundle import Scope
from kvscope_runtime.contract.engine import CachePolicy, PublicTokens, ScopeRule
from kvscope_runtime.contract.features import ERASURE
from kvscope_runtime.gate.access import salts
from kvscope_runtime.gate.access.policy import Policy
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.adapters import Adapters
from kvscope_runtime.gate.sync.engine import Engine
from kvscope_runtime.gate.sync.erasure import ErasureRounds

ROTATION_SPACING = 5.0
"""With thousands of staggered scopes one is always rotating, and each policy stalls the engine briefly."""


class CacheSync:
    def __init__(self, pod: PodState, engine: Engine, *, adapters: Adapters) -> None:
        self.public: tuple[PublicTokens, ...] = ()
        self._pod = pod
        self._engine = engine
        self._adapters = adapters
        self._erasure = ErasureRounds(pod, engine)
        self._lock = asyncio.Lock()
        self._policy: Policy | None = None
        self._rules: dict[str, ScopeRule] = {}
        self._rules_due = math.inf
        self._sent: CachePolicy | None = None

    async def reconcile(self) -> None:
        async with self._lock:
            policy = self._pod.enforced
            if policy is not self._policy or time.time() >= self._rules_due:
                self._draw_rules(policy)
            wanted = CachePolicy(
                scopes=self._rules,
                adapter_revisions=self._adapters.known,
                public=self.public,
                public_share=policy.bundle.public_share,
                eviction=policy.bundle.eviction,
            )
            leaving, prefixes_lag = self._adapters.leaving, self._prefixes_lag(policy)
            if wanted != self._sent:
                await self._engine.configure(wanted)
            self._sent = wanted
            self._pod.cache.stats = await self._engine.stats()
            if ERASURE not in self._pod.disabled():
                serial = policy.bundle.serial
                await self._erasure.reconcile(serial, wanted, leaving=leaving, prefixes_lag=prefixes_lag)

    def _prefixes_lag(self, policy: Policy) -> bool:
        """Whether `public` may still hold a prefix that the bundle has dropped."""
        rendered = {prefix.name: prefix for prefix, _ in self._pod.prefixes.progress}
        staying = {"", *(self._adapters.loaded - self._adapters.leaving)}
        return bool(self.public) and (
            rendered != {prefix.name: prefix for prefix in policy.bundle.public_prefixes}
            or any(each.adapter_revision not in staying for each in self.public)
        )

    def _rule(self, scope: Scope, now: float) -> ScopeRule:
        generation, pod = salts.generation(scope, now), self._pod
        disk_key = salts.disk_key(scope, generation, identity=pod.identity) if pod.has_disk else ""
        return ScopeRule(generation, scope.budget, disk_key)

    def _draw_rules(self, policy: Policy) -> None:
        now, scopes = time.time(), policy.bundle.scopes
        rules = {name: self._rule(scope, now) for name, scope in scopes.items()}
        if self._policy is not None:
            for name, before in self._policy.bundle.scopes.items():
                if name in rules and rules[name].generation != self._rules[name].generation:
                    self._pod.cache.rotations[
                        "schedule" if before.epoch == scopes[name].epoch else "epoch"
                    ] += 1
        soonest = min((salts.next_rotation(scope, now) for scope in scopes.values()), default=math.inf)
        self._policy, self._rules, self._rules_due = policy, rules, max(soonest, now + ROTATION_SPACING)
