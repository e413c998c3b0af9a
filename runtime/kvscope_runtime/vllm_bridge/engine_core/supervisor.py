"""Follows each request from its arrival to its end, and reports what the cache did for it.

All of kvscope's state in the engine core hangs from here, so that no name can clash with one of vLLM's.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from kvscope_runtime.cache.accounts import Owner
from kvscope_runtime.cache.admission import Admission
from kvscope_runtime.cache.scoped import Finding, ScopedCache
from kvscope_runtime.contract.engine import (
    CachePolicy,
    CacheStats,
    MissingHook,
    Outcome,
    QueueCause,
    features_lost,
)
from kvscope_runtime.contract.features import BUDGETS, FAIR_QUEUE, TIERS
from kvscope_runtime.vllm_bridge.compat import hooks, tier_settings, wire
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core import adapter_slots, fit, free_list, grammars, shortcut
from kvscope_runtime.vllm_bridge.engine_core.blocks import ManagedBlocks, StockBlocks
from kvscope_runtime.vllm_bridge.engine_core.endings import Endings
from kvscope_runtime.vllm_bridge.engine_core.erasure import Eraser
from kvscope_runtime.vllm_bridge.engine_core.guard import Guard
from kvscope_runtime.vllm_bridge.engine_core.hits import HitCheck
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.layered import LayeredBlocks
from kvscope_runtime.vllm_bridge.engine_core.overflow import Overflows
from kvscope_runtime.vllm_bridge.engine_core.throttle import Throttle
from kvscope_runtime.vllm_bridge.engine_core.tiers import Tiers
from kvscope_runtime.vllm_bridge.engine_core.turns import Turns


class Supervisor:
    def __init__(
        self,
        scheduler: Any,
        *,
        stock_add: Callable[[Any], None],
        clock: Callable[[], float],
        without: Sequence[MissingHook] = (),
    ) -> None:
        """`without` are the hooks, of any process, that the self-test found missing."""
        self.jobs: dict[str, Job] = {}
        self.unreported: dict[str, Job] = {}
        """Those that have started and have had no output yet."""
        self.patches = patches = Patches(scheduler=scheduler)
        for missing in without:
            patches.give_up(hooks.REGISTRY[missing.name], missing.problem)
        patches.fits(hooks.SCHEDULER)
        self._manager = manager = scheduler.kv_cache_manager
        pool, is_plain = manager.block_pool, fit.is_plain(scheduler)
        layout = fit.layout_of(scheduler, patches)
        if managed := not fit.why_unmanaged(scheduler):
            patches.roots["group"] = manager.coordinator.single_type_managers[0]
            managed = free_list.can_replace(pool, patches) and (is_plain or patches.fits(hooks.CHECKPOINTS))
        self._throttles, explains = patches.fits(hooks.QUEUE), patches.fits(hooks.FINDINGS)
        patches.fits(hooks.FAIR_TURNS)
        if adapters := scheduler.vllm_config.lora_config is not None:
            adapter_slots.count_all_running(scheduler, patches)
        if managed:
            patches.fits(hooks.GUARANTEES)
        if tier_settings.memory_bytes():
            patches.fits(hooks.OFFLOAD)
        grammars.share_compilers(scheduler.structured_output_manager, patches)

        self.cache = ScopedCache(
            range(1, len(pool.blocks)),  # Block 0 is vLLM's null block.
            layout=layout,
            forget=lambda blocks: pool.evict_blocks(set(blocks)),
            clock=clock,
            longest_request=scheduler.max_model_len,
            disabled=features_lost(patches.missing()) | fit.disabled_features(scheduler),
        )
        kind = (ManagedBlocks if is_plain else LayeredBlocks) if managed else StockBlocks
        self.blocks = kind(scheduler, self.cache, self.jobs, patches)
        self.endings = Endings(scheduler)
        HitCheck(manager, self.blocks, self.jobs, patches)
        self.tiers = self._tiers(scheduler, clock) if tier_settings.memory_bytes() else None
        if managed and self._throttles:
            shortcut.skip_within_blocks(scheduler, layout, patches)
        self.eraser = Eraser(pool, self.blocks, self.jobs, guard_null=adapters and not is_plain)
        self._overflows = None
        if adapters and patches.fits(hooks.OVERFLOW):
            self._overflows = Overflows(scheduler, self.blocks, self.jobs, patches, purge=self._purge)
        self.throttle = Throttle(scheduler, self.blocks, stock_add=stock_add)
        steps_per_block = scheduler.block_size // (1 + getattr(scheduler, "num_spec_tokens", 0))
        self.admission = Admission(
            self.throttle,
            clock=clock,
            steps_per_block=steps_per_block,
            width=layout.to_run(layout.block_size),
        )
        self._scheduler = scheduler
        self._clock = clock
        self._turns = self._guard = None
        if FAIR_QUEUE not in self.cache.disabled:
            self._turns = Turns(
                scheduler, self.cache, self.jobs, patches, busy=self.admission.busy, clock=clock
            )
        if BUDGETS not in self.cache.disabled:
            self._guard = Guard(scheduler, self.cache, self.jobs, patches)
        self._has_policy = False
        self._expiring: set[str] = set()
        if explains:
            self._stock_record = patches.wrap(
                hooks.FINDINGS, manager, "record_prefix_cache_stats", self._begin
            )
        for hook, is_on in {
            hooks.SCHEDULER: True,
            hooks.FREE_LIST: managed,
            hooks.QUEUE: self._throttles,
            hooks.FINDINGS: explains,
        }.items():
            if is_on:
                patches.watch_overrides(hook, "scheduler")

    def configure(self, policy: CachePolicy) -> None:
        self._has_policy = True
        self.blocks.configure(policy)
        self._expiring = {scope for scope, one in self.cache.accounts.items() if one.max_idle is not None}
        if self.tiers:
            self.tiers.configure()
        for job in self.jobs.values():
            self.admission.watch(job.account)

    def tend(self) -> None:
        if self._expiring:
            self.eraser.expire(self._expiring)
        if self.tiers:
            self.tiers.tend(self._expiring)

    def sweep(self) -> set[str]:
        return self.eraser.sweep() | (self.tiers.sweep() if self.tiers else set())

    def stats(self) -> CacheStats:
        overflows = self._overflows.counts() if self._overflows else {}
        tiers = self.tiers.stats() if self.tiers else {}
        return replace(
            self.cache.stats(), overflows=overflows, tool_calls=self.endings.tool_calls, tiers=tiers
        )

    def missing_hooks(self, occasions: list[str]) -> list[MissingHook]:
        if self._overflows:
            self._overflows.prove()
        return self.patches.missing(occasions)

    def arrive(self, request: Any) -> None:
        job = self.jobs[request.request_id] = Job(request, self.cache, caching=self._manager.enable_caching)
        job.arrived_at = job.in_line_since = self._clock()
        if self._throttles:
            job.arrived_in = self._scheduler.current_step
            job.worst_case = self.throttle.worst_case(request)
        if job.account.max_idle is not None:
            self.cache.pool.expire(job.account)
        if self.tiers:
            self.tiers.arrive(job)
        self.admission.arrive(job)

    def before_step(self) -> None:
        self.blocks.before_step()
        if self.tiers:
            self.tiers.before_step()
        if self.admission.watched:
            self.admission.review()
        if self._turns:
            self._turns.before_step()
        # Until then the guard stays in place, for the self-test to see it fire.
        if self._guard and self._has_policy:
            self._guard.before_step()

    def after_step(self, plan: Any) -> None:
        if self.tiers:
            self.tiers.after_step(plan)
        self.eraser.after_step(plan)
        if self._turns:
            self._turns.after_step(plan)
        if self.admission.crowded:
            self.admission.thin_out()

    def leave(self, job: Job) -> None:
        del self.jobs[job.request.request_id]
        self.admission.leave(job)
        if self.tiers:
            self.tiers.leave(job)
        if self._turns:
            self._turns.leave(job)

    def report(self, outputs: dict[int, Any]) -> None:
        """Attaches outcomes to first outputs, and adds an output for each refusal."""
        now, unreported = self._clock(), self.unreported
        for batch in outputs.values():
            for output in [output for output in batch.outputs if output.request_id in unreported]:
                job = unreported.pop(output.request_id)
                assert job.finding is not None
                tiers = job.from_tiers(job.finding.matched_tokens)
                _attach(output, job, Outcome(*job.finding, now - job.started_at, *_waits(job), None, *tiers))
                if not job.keeps and output.prefill_stats is not None:
                    output.prefill_stats.num_cache_creation_tokens = 0
        for job, why in self.throttle.refused:
            output = EngineCoreOutput(job.request.request_id, [], finish_reason=FinishReason.ABORT)
            unrun = Finding(job.prompt_tokens, 0, 0, "bypassed")
            job.started_at = now
            _attach(output, job, Outcome(*unrun, 0.0, *_waits(job), why))
            outputs.setdefault(job.request.client_index, EngineCoreOutputs(outputs=[])).outputs.append(output)
        self.throttle.refused.clear()

    def _tiers(self, scheduler: Any, clock: Callable[[], float]) -> Tiers | None:
        disabled = self.cache.disabled
        if reason := disabled.get(TIERS) or fit.why_no_tiers(scheduler, disabled):
            disabled[TIERS] = reason
            return None
        assert isinstance(self.blocks, ManagedBlocks)
        return Tiers(scheduler, self.blocks, self.jobs, self.patches, clock=clock)

    def _purge(self, owners: set[Owner]) -> None:
        self.blocks.purge(owners.__contains__)
        if self.tiers:
            self.tiers.purge(owners)

    def _begin(self, request: Any, num_hits: int) -> None:
        """vLLM calls this when it has given a request its blocks, and again after each preemption."""
        self._stock_record(request, num_hits)
        job = self.jobs[request.request_id]
        if job.finding is None:
            self.admission.begin(job)
            job.started_at = self._clock() - job.tier_wait
            if not self._throttles or self._scheduler.current_step <= job.arrived_in + 1:
                job.arrived_at = job.started_at  # It missed no step.
            job.finding = self.cache.explain(
                job,
                tokens=request.prompt_token_ids or (),
                hashes=self.blocks.hashes(request),
                matched_tokens=num_hits,
                reads=self._manager.prefix_cache_lookup_enabled(request),
            )
            if job.ticket:
                self.unreported[request.request_id] = job


def _waits(job: Job) -> tuple[float, float, QueueCause | None]:
    """Three fields of its `Outcome`."""
    queued = job.started_at - job.arrived_at
    cause = job.held_for if 2 * job.waited > queued else "engine-full"
    return job.waited, queued, cause if queued else None


def _attach(output: Any, job: Job, outcome: Outcome) -> None:
    header = wire.encode_outcome(outcome, job.ticket)
    output.trace_headers = {**(output.trace_headers or {}), wire.OUTCOME_HEADER: header}
