"""Follows each request from its arrival to its end, and reports what the cache did for it.

All of kvscope's state in the engine core hangs from here, so that no name can clash with one of vLLM's.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from kvscope_runtime.cache.admission import Admission
from kvscope_runtime.cache.scoped import Finding
from kvscope_runtime.contract.engine import CachePolicy, Outcome
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.engine_core import fit
from kvscope_runtime.vllm_bridge.engine_core.blocks import CheckedBlocks, ManagedBlocks
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.throttle import Throttle


class Supervisor:
    def __init__(
        self, scheduler: Any, *, stock_add: Callable[[Any], None], clock: Callable[[], float]
    ) -> None:
        self.jobs: dict[str, Job] = {}
        self.unreported: dict[str, Job] = {}
        """Those that have started and have had no output yet."""
        self.blocks = (ManagedBlocks if fit.is_plain(scheduler) else CheckedBlocks)(scheduler, self.jobs)
        self.cache = self.blocks.cache
        self.throttle = Throttle(scheduler, self.blocks, stock_add=stock_add)
        steps_per_block = scheduler.block_size // (1 + scheduler.num_spec_tokens)
        self.admission = Admission(self.throttle, clock=clock, steps_per_block=steps_per_block)
        self._clock = clock
        self._recomputed = int(getattr(scheduler, "use_eagle_block_drop", False))
        self._manager = manager = scheduler.kv_cache_manager
        self._stock_record, manager.record_prefix_cache_stats = manager.record_prefix_cache_stats, self._begin

    def configure(self, policy: CachePolicy) -> None:
        self.blocks.configure(policy)
        for job in self.jobs.values():
            self.admission.watch(job.account)

    def arrive(self, request: Any) -> None:
        job = self.jobs[request.request_id] = Job(request, self.cache, caching=self._manager.enable_caching)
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
