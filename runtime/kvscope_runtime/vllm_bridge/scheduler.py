"""vLLM's own scheduler, with kvscope's cache under it. This runs in the engine core's process.

vLLM still decides what runs when. The subclass follows each request from arrival to end, and leaves the
blocks to `blocks` and the waiting for budgets to `throttle`. An exception here ends the engine, so nothing
that a request can carry may cause one.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus

from kvscope_runtime.cache.admission import Admission
from kvscope_runtime.cache.scoped import Finding
from kvscope_runtime.contract.engine import CachePolicy, Outcome
from kvscope_runtime.vllm_bridge import fit, wire
from kvscope_runtime.vllm_bridge.blocks import CheckedBlocks, ManagedBlocks
from kvscope_runtime.vllm_bridge.job import Job
from kvscope_runtime.vllm_bridge.throttle import Throttle

_COMPUTED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class ScopedScheduler(Scheduler):  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> "ScopedScheduler":
        """Becomes asynchronous exactly where vLLM's own choice would be."""
        config = kwargs["vllm_config"] if "vllm_config" in kwargs else args[0]
        fit.check_config(config)
        return object.__new__(AsyncScopedScheduler if config.scheduler_config.async_scheduling else cls)

    def __init__(self, *args: Any, clock: Callable[[], float] = time.monotonic, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        fit.check_hooks(self, Scheduler)
        self.kvscope = Supervisor(self, stock_add=super().add_request, clock=clock)

    def add_request(self, request: Any) -> None:
        if request.request_id in self.requests:
            super().add_request(request)  # More input for a resumable request.
        else:
            self.kvscope.arrive(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self.kvscope.admission.watched:
            self.kvscope.admission.review()
        return super().schedule(*args, **kwargs)

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().update_from_output(*args, **kwargs)
        if self.kvscope.unreported or self.kvscope.throttle.refused:
            self.kvscope.report(outputs)
        return outputs

    def finish_requests(self, request_ids: str | Iterable[str] | None, finished_status: Any) -> Any:
        # vLLM can only finish what it knows, so a request that was held back is handed over first.
        jobs = self.kvscope.jobs
        named = [request_ids] if isinstance(request_ids, str) else request_ids
        ids = list(jobs if named is None else named)
        for request_id in ids:
            if request_id in jobs and request_id not in self.requests:
                super().add_request(jobs[request_id].request)
            self.kvscope.unreported.pop(request_id, None)
        return super().finish_requests(ids, finished_status)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        job = self.kvscope.jobs[request.request_id]
        if job.stamp.warms and request.status in _COMPUTED:
            self.kvscope.blocks.pin(job)
        result = super()._free_request(request, *args, **kwargs)
        self.kvscope.leave(job)
        return result

    def get_num_unfinished_requests(self) -> int:
        """Keeps the engine stepping while requests are held back, unless it is paused."""
        unfinished: int = super().get_num_unfinished_requests()
        held_back = self.kvscope.admission.held_back
        return unfinished + held_back if held_back and self.pause_state.name == "UNPAUSED" else unfinished

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        self.kvscope.blocks.clear()
        done: bool = super().reset_prefix_cache(*args, **kwargs)
        self.kvscope.blocks.clear()  # vLLM may have preempted requests in order to succeed.
        return done


class AsyncScopedScheduler(ScopedScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


class Supervisor:
    """All of kvscope's state, kept off the scheduler so that no name can clash with one of vLLM's."""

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


def _configure(core: Any, policy: bytes) -> None:
    core.scheduler.kvscope.configure(wire.decode_policy(policy))


def _stats(core: Any) -> bytes:
    return wire.STATS.dump_json(core.scheduler.kvscope.cache.stats())


# vLLM lets the API server call any method of the engine core, between two steps.
setattr(EngineCore, wire.CONFIGURE_METHOD, _configure)
setattr(EngineCore, wire.STATS_METHOD, _stats)
