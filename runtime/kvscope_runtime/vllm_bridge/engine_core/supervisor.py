"""Follows each request from its arrival to its end, and reports what the cache did for it.

All of kvscope's state in the engine core hangs from here, so that no name can clash with one of vLLM's.
"""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from kvscope_runtime.cache.admission import Admission
from kvscope_runtime.cache.scoped import Finding, ScopedCache
from kvscope_runtime.contract.engine import CachePolicy, MissingHook, Outcome, features_lost
from kvscope_runtime.vllm_bridge.compat import hooks, wire
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core import fit, free_list
from kvscope_runtime.vllm_bridge.engine_core.blocks import ManagedBlocks, StockBlocks
from kvscope_runtime.vllm_bridge.engine_core.hits import HitCheck
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.throttle import Throttle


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
        pool, managed = manager.block_pool, fit.is_plain(scheduler)
        if managed:
            [patches.roots["group"]] = manager.coordinator.single_type_managers
            managed = free_list.can_replace(pool, patches)
        self._throttles, explains = patches.fits(hooks.QUEUE), patches.fits(hooks.FINDINGS)

        self.cache = ScopedCache(
            range(1, len(pool.blocks)),  # Block 0 is vLLM's null block.
            block_size=scheduler.block_size,
            forget=lambda blocks: pool.evict_blocks(set(blocks)),
            longest_request=-(-scheduler.max_model_len // scheduler.block_size),
            disabled=features_lost(patches.missing()) | fit.disabled_features(scheduler),
        )
        HitCheck(manager, self.cache, self.jobs, patches)
        self.blocks = (ManagedBlocks if managed else StockBlocks)(scheduler, self.cache, self.jobs, patches)
        self.throttle = Throttle(scheduler, self.blocks, stock_add=stock_add)
        steps_per_block = scheduler.block_size // (1 + getattr(scheduler, "num_spec_tokens", 0))
        self.admission = Admission(self.throttle, clock=clock, steps_per_block=steps_per_block)
        self._clock = clock
        self._recomputed = int(getattr(scheduler, "use_eagle_block_drop", False))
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
        self.blocks.configure(policy)
        for job in self.jobs.values():
            self.admission.watch(job.account)

    def arrive(self, request: Any) -> None:
        job = self.jobs[request.request_id] = Job(request, self.cache, caching=self._manager.enable_caching)
        if self._throttles:
            job.worst_case = self.throttle.worst_case(request)
        self.admission.arrive(job)

    def leave(self, job: Job) -> None:
        del self.jobs[job.request.request_id]
        self.admission.leave(job)

    def report(self, outputs: dict[int, Any]) -> None:
        """Attaches outcomes to first outputs, and adds an output for each refusal."""
        now, unreported = self._clock(), self.unreported
        for batch in outputs.values():
            for output in [output for output in batch.outputs if output.request_id in unreported]:
                job = unreported.pop(output.request_id)
                assert job.finding is not None
                _attach(output, job, Outcome(*job.finding, now - job.started_at, job.waited))
                if not job.keeps and output.prefill_stats is not None:
                    output.prefill_stats.num_cache_creation_tokens = 0
        for job in self.throttle.refused:
            output = EngineCoreOutput(job.request.request_id, [], finish_reason=FinishReason.ABORT)
            unrun = Finding(job.prompt_tokens, 0, 0, "bypassed")
            _attach(output, job, Outcome(*unrun, budget_wait_seconds=job.waited, refused=True))
            outputs.setdefault(job.request.client_index, EngineCoreOutputs(outputs=[])).outputs.append(output)
        self.throttle.refused.clear()

    def _begin(self, request: Any, num_hits: int) -> None:
        """vLLM calls this when it has given a request its blocks, and again after each preemption."""
        self._stock_record(request, num_hits)
        job = self.jobs[request.request_id]
        if job.finding is None:
            job.started_at = self._clock()
            job.finding = self.cache.explain(
                job,
                tokens=request.prompt_token_ids or (),
                hashes=self.blocks.hashes(request),
                matched_tokens=num_hits,
                reads=self._manager.prefix_cache_lookup_enabled(request),
                recomputed=self._recomputed,
            )
            if job.ticket:
                self.unreported[request.request_id] = job


def _attach(output: Any, job: Job, outcome: Outcome) -> None:
    header = wire.encode_outcome(outcome, job.ticket)
    output.trace_headers = {**(output.trace_headers or {}), wire.OUTCOME_HEADER: header}
