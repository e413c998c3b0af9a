"""Ends a request whose adapter drove its numbers out of range, and unlists its owner's blocks.

Others are safe without this, by `erasure`. The adapter stays in service: if a caller could switch it off
with one prompt, a tenant could take a shared adapter from the rest.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from kvscope_runtime.cache.accounts import PUBLIC, Owner
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.compat.hooks import OVERFLOW
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core.blocks import StockBlocks
from kvscope_runtime.vllm_bridge.engine_core.job import Job


class Overflows:
    def __init__(
        self,
        scheduler: Any,
        blocks: StockBlocks,
        jobs: dict[str, Job],
        patches: Patches,
        *,
        purge: Callable[[set[Owner]], None],
    ) -> None:
        self._counts: Counter[str] = Counter()
        self._scheduler = scheduler
        self._purge = purge
        self._cache = blocks.cache
        self._jobs = jobs
        self._patches = patches
        self._has_seen_counts = False
        self._stock_update = patches.wrap(OVERFLOW, scheduler, "update_from_output", self._update)

    def counts(self) -> dict[str, int]:
        """By adapter revision, of those that are current."""
        current = self._cache.policy.adapter_revisions
        return {revision: count for revision, count in self._counts.items() if revision in current}

    def prove(self) -> None:
        if not self._has_seen_counts:
            self._patches.give_up(OVERFLOW, "the model runner does not count the NaNs in its logits")

    def _update(self, plan: Any, result: Any) -> Any:
        """They end first, as an abort would, so that vLLM passes over what they sampled."""
        ended = [job for request_id in self._not_finite(result) if (job := self._adapted(request_id))]
        for job in ended:
            self._end(job)
        if ended:
            # Some of their blocks may be idle already: behind a sliding window, or after a preemption.
            self._purge({job.owner for job in ended})
        outputs = self._stock_update(plan, result)
        for job in ended:
            output = EngineCoreOutput(job.request.request_id, [], finish_reason=FinishReason.ERROR)
            output.trace_headers = {wire.OVERFLOW_HEADER: str(job.ticket)}
            outputs.setdefault(job.request.client_index, EngineCoreOutputs(outputs=[])).outputs.append(output)
        return outputs

    def _not_finite(self, result: Any) -> list[str]:
        if nans := result.num_nans_in_logits:
            self._has_seen_counts = True
            return [request_id for request_id, count in nans.items() if count] if any(nans.values()) else []
        if result.pooler_output:
            self._has_seen_counts = True
            pooled = zip(result.req_ids, result.pooler_output, strict=False)
            return [
                request_id
                for request_id, values in pooled
                if values is not None and self._adapted(request_id) and not values.isfinite().all()
            ]
        return []

    def _adapted(self, request_id: str) -> Job | None:
        job = self._jobs.get(request_id)
        return job if job and job.stamp.adapter_revision else None

    def _end(self, job: Job) -> None:
        manager, request_id = self._scheduler.kv_cache_manager, job.request.request_id
        held = {block for group in manager.get_block_ids(request_id) for block in group if block}
        manager.block_pool.evict_blocks({block for block in held if self._cache.owners[block] is not PUBLIC})
        job.keeps = False
        self._scheduler.finish_requests(request_id, RequestStatus.FINISHED_ERROR)
        self._counts[job.stamp.adapter_revision] += 1
