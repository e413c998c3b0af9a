"""The pod's own metrics. Counting is a dict update on the event loop; the admin port's thread exposes them.

Cardinality is bounded by `Labels`: past its cap, further tenants or scopes are counted together.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvscope_runtime.contract.engine import DISK_FAILURES, CacheStats, Outcome, TierStats
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.telemetry import explain
from kvscope_runtime.gate.telemetry.held import HeldOverTime

MAX_LABELS = 1000
OTHER = "(other)"
_DECAY = 0.99

Series = Mapping[Any, float]
"""By the tuple of label values."""

_WHO = ("tenant", "adapter")
_COUNTERS = {
    "requests": ((*_WHO, "reason"), "Requests that ran a prompt, by why matching stopped."),
    "reused_tokens": ((*_WHO, "source"), "Prompt tokens served from private or public blocks."),
    "tier_reused_tokens": ((*_WHO, "tier"), "The reused tokens that came from memory or from disk."),
    "recomputed_tokens": ((*_WHO, "reason"), "Prompt tokens that were computed."),
    "output_tokens": (_WHO, "Tokens generated, also for a client that left."),
    "evicted_requested_tokens": ((*_WHO, "cause"), "Tokens that were evicted and then asked for again."),
    "prefix_breaks": ((*_WHO, "part", "change"), "Requests whose reuse ended at a part that had changed."),
    "openings": ((*_WHO, "seen"), "Requests, by whether their caller had begun one in the same way before."),
    "routed_requests": ((*_WHO, "by"), "Requests that came through the router, by how it placed them."),
    "prefill_seconds": (_WHO, "Seconds from a prompt's first step to its first token."),
    "prefill_saved_estimate_seconds": (
        _WHO,
        "An estimate: reused tokens at this pod's recent prefill speed.",
    ),
    "budget_wait_seconds": (_WHO, "Seconds that requests waited for their scope's budget."),
    "queued_seconds": ((*_WHO, "cause"), "Seconds that requests waited for their first step, by why."),
    "budget_refusals": (_WHO, "Requests answered 429 for their budget's maxWait or maxQueued."),
    "refusals": (("code",), "Requests that the gate refused or ended."),
}


class Labels:
    """The first `MAX_LABELS` label sets keep their own series, so that no counter ever goes down."""

    def __init__(self) -> None:
        self._known: set[tuple[str, ...]] = set()

    def __call__(self, *labels: str) -> tuple[str, ...]:
        if labels not in self._known:
            if len(self._known) >= MAX_LABELS:
                return (OTHER,) * len(labels)
            self._known.add(labels)
        return labels


class Metrics(Collector):
    def __init__(self, pod: PodState) -> None:
        self._pod = pod
        self._callers = Labels()
        self._scopes = Labels()
        self.held = HeldOverTime(pod, label=self._scopes)
        self._counts: dict[str, defaultdict[tuple[str, ...], float]] = {
            name: defaultdict(float) for name in _COUNTERS
        }
        self._recent_seconds = 0.0
        self._recent_tokens = 0.0

    def observe(self, call: Call) -> None:
        if call.refusal is not None:
            self._counts["refusals"][call.refusal.code,] += 1
        if call.caller is None or not (call.outcomes or call.outputs):
            return
        who = self._callers(call.caller.tenant, call.adapter or "")
        self._counts["output_tokens"][who] += call.output_tokens or 0
        if not call.outcomes:
            return
        if outcome := explain.summary(call):
            self._count(who, outcome)
            if call.routed:
                self._counts["routed_requests"][*who, call.routed] += 1
            if call.opening_repeats is not None:
                self._counts["openings"][*who, "before" if call.opening_repeats else "never"] += 1
            if (broke := call.broke) and broke.change != "new":
                self._counts["prefix_breaks"][*who, broke.part.partition("[")[0], broke.change] += 1
        else:
            self._counts["budget_refusals"][who] += 1
            self._counts["budget_wait_seconds"][who] += call.outcomes[0].budget_wait_seconds
        if cause := (waited := outcome or call.outcomes[0]).queued_for:
            self._counts["queued_seconds"][*who, cause] += waited.queued_seconds

    def collect(self) -> Iterator[Metric]:
        for name, (labels, text) in _COUNTERS.items():
            yield _family(CounterMetricFamily, name, text, self._counts[name].copy(), labels)
        text = "The tokens that a scope has held on the device, times the seconds that it held them."
        yield _family(CounterMetricFamily, "held_token_seconds", text, self.held.totals.copy(), ("scope",))
        yield from self._pod_metrics()
        if stats := self._pod.cache.stats:
            yield from _with_ranks([self._pool_metrics(rank) for rank in stats.ranks or (stats,)])

    def _count(self, who: tuple[str, ...], outcome: Outcome) -> None:
        counts = self._counts
        computed = outcome.prompt_tokens - outcome.matched_tokens
        counts["requests"][*who, outcome.reason] += 1
        counts["recomputed_tokens"][*who, outcome.reason] += computed
        counts["reused_tokens"][*who, "private"] += outcome.matched_tokens - outcome.public_tokens
        counts["reused_tokens"][*who, "public"] += outcome.public_tokens
        if outcome.memory_tokens or outcome.disk_tokens:
            counts["tier_reused_tokens"][*who, "memory"] += outcome.memory_tokens
            counts["tier_reused_tokens"][*who, "disk"] += outcome.disk_tokens
        counts["prefill_seconds"][who] += outcome.prefill_seconds
        counts["budget_wait_seconds"][who] += outcome.budget_wait_seconds
        if outcome.evicted_tokens:
            counts["evicted_requested_tokens"][*who, outcome.eviction_cause or "pressure"] += (
                outcome.evicted_tokens
            )
        # A hit's time is mostly overhead, and would overstate what a token costs.
        if computed >= outcome.matched_tokens:
            self._recent_seconds = self._recent_seconds * _DECAY + outcome.prefill_seconds
            self._recent_tokens = self._recent_tokens * _DECAY + computed
        if self._recent_tokens:
            saved = outcome.matched_tokens * self._recent_seconds / self._recent_tokens
            counts["prefill_saved_estimate_seconds"][who] += saved

    def _pod_metrics(self) -> Iterator[Metric]:
        pod = self._pod
        rotations = {(cause,): count for cause, count in pod.cache.rotations.items()}
        text = "Scopes whose salt changed, by a new epoch or on schedule."
        yield _family(CounterMetricFamily, "rotations", text, rotations, ("cause",))
        text = "Times that an adapter's names moved to another revision."
        yield _family(CounterMetricFamily, "adapter_swaps", text, {(): pod.adapters.swaps}, ())
        yield _gauge("bundle_serial", "The bundle in force.", pod.policy.serial)
        yield _gauge("bundle_broken", "1 while the mounted bundle cannot be taken.", bool(pod.policy.error))
        yield _gauge("open_requests", "Requests inside the gate.", len(pod.traffic.calls))
        if pod.policy.current is None:
            return
        yield _gauge("policy_age_seconds", "Since the operator last confirmed the bundle.", pod.policy.age())
        bundle = pod.policy.current.bundle
        about = {
            "cache_namespace": bundle.name,
            "version": str(bundle.version.number),
            "identity": pod.identity,
            "model_revision": bundle.version.model_revision,
            "vllm_version": pod.abilities.engine_version,
        }
        yield _gauges("engine_info", "What this pod runs.", {tuple(about.values()): 1}, *about)
        serving = {(name, each.revision): 1 for name, each in pod.adapters.serving.items()}
        yield _gauges("adapter_info", "The revision behind each adapter.", serving, "adapter", "revision")
        counts = pod.cache.stats.overflows if pod.cache.stats else {}
        ended = {
            (name, each.revision): counts.get(each.digest, 0) for name, each in pod.adapters.serving.items()
        }
        text = "Engine requests that were ended because their adapter's numbers went out of range."
        yield _family(CounterMetricFamily, "adapter_overflows", text, ended, ("adapter", "revision"))
        if (erased := pod.erased_serial()) is not None:
            yield _gauge("erased_serial", "The newest bundle whose retired state is overwritten.", erased)
        shared = {(name,): now.state == "ready" for name, now in pod.public_prefixes().items()}
        yield _gauges("public_prefix_ready", "1 once the prefix is warmed and shared.", shared, "prefix")

    def _pool_metrics(self, stats: CacheStats) -> Iterator[Metric]:
        yield _gauge("cache_blocks", "Blocks in the pool.", stats.blocks)
        yield _gauge("cache_block_size_tokens", "Tokens in a block.", stats.block_size)
        yield _gauge("public_blocks", "Blocks pinned by public prefixes.", stats.public_blocks)
        yield _gauge("guarantee_scale", "Below 1 when guarantees exceed the pool.", stats.guarantee_scale)
        text = "Hits served as misses because their blocks had another owner."
        yield _family(CounterMetricFamily, "owner_mismatches", text, {(): stats.owner_mismatches}, ())
        text = "Engine requests whose output Adaptive eviction recognised as a tool call."
        yield _family(CounterMetricFamily, "tool_call_turns", text, {(): stats.tool_calls}, ())

        held, budget, waiting, queued, breached = (Counter[tuple[str, ...]]() for _ in range(5))
        for name, usage in stats.scopes.items():
            if not self._is_listed(name):
                continue
            scope = self._scopes(name)
            held[*scope, "running"] += usage.running
            held[*scope, "idle"] += usage.idle
            budget[*scope, "guaranteed"] += usage.guaranteed
            if usage.limit is not None:
                budget[*scope, "limit"] += usage.limit
            waiting[scope] += usage.waiting
            queued[scope] += usage.queued
            breached[scope] += usage.breached
        yield _gauges("scope_blocks", "Blocks that a scope holds.", held, "scope", "state")
        yield _gauges("scope_budget_blocks", "A scope's budget.", budget, "scope", "bound")
        yield _gauges("scope_waiting_requests", "Requests held back by a scope's budget.", waiting, "scope")
        yield _gauges("scope_queued_requests", "Requests that wait for a full engine.", queued, "scope")
        text = "Guaranteed blocks lost to running requests."
        yield _family(CounterMetricFamily, "guarantee_breached_blocks", text, breached, ("scope",))
        yield from self._tier_metrics(stats.tiers)

    def _tier_metrics(self, tiers: Mapping[str, TierStats]) -> Iterator[Metric]:
        held, budget = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
        for tier, stats in tiers.items():
            for name, usage in stats.scopes.items():
                if self._is_listed(name):
                    held[tier, *(scope := self._scopes(name))] += usage.held
                    budget[tier, *scope, "guaranteed"] += usage.guaranteed
                    if usage.limit is not None:
                        budget[tier, *scope, "limit"] += usage.limit
        sizes = {(tier,): stats.blocks for tier, stats in tiers.items()}
        yield _gauges("tier_blocks", "Blocks that a tier can hold.", sizes, "tier")
        yield _gauges("tier_scope_blocks", "Blocks that a scope holds in a tier.", held, "tier", "scope")
        text = "A scope's budget in a tier."
        yield _gauges("tier_scope_budget_blocks", text, budget, "tier", "scope", "bound")
        disk = tiers.get("disk")
        failures = {(cause,): disk.failures.get(cause, 0) for cause in DISK_FAILURES} if disk else {}
        text = "Reads and writes of the disk tier that were given up."
        yield _family(CounterMetricFamily, "disk_failures", text, failures, ("cause",))

    def _is_listed(self, scope: str) -> bool:
        """Not the self-test's, nor one that has just been retired."""
        policy = self._pod.policy.current
        return policy is not None and scope in policy.bundle.scopes


def _with_ranks(pools: Sequence[Iterator[Metric]]) -> Iterator[Metric]:
    """Each rank has a pool of its own. A pod with only one has no such label."""
    for families in zip(*pools, strict=True):
        if len(families) > 1:
            families[0].samples = [
                sample._replace(labels=sample.labels | {"rank": str(rank)})
                for rank, family in enumerate(families)
                for sample in family.samples
            ]
        yield families[0]


def _gauge(name: str, text: str, value: float) -> Metric:
    return _gauges(name, text, {(): value})


def _gauges(name: str, text: str, series: Series, *labels: str) -> Metric:
    return _family(GaugeMetricFamily, name, text, series, labels)


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    text: str,
    series: Series,
    labels: tuple[str, ...],
) -> Metric:
    family = kind(f"kvscope_{name}", text, labels=labels)
    for values, value in series.items():
        family.add_metric(values, float(value))
    return family
