"""Carries out the decisions of `cache.admission` on vLLM's scheduler.

A request that is held back is in none of vLLM's queues, so vLLM's count of waiting requests and its queue
time, by which pods are scaled, leave it out.
"""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

from vllm.v1.request import RequestStatus

from kvscope_runtime.cache.accounts import Visit
from kvscope_runtime.contract.engine import QueueRefusal
from kvscope_runtime.vllm_bridge.engine_core.blocks import StockBlocks
from kvscope_runtime.vllm_bridge.engine_core.job import Job


class Throttle:
    def __init__(self, scheduler: Any, blocks: StockBlocks, *, stock_add: Callable[[Any], None]) -> None:
        self.refused: list[tuple[Job, QueueRefusal]] = []
        self._scheduler = scheduler
        self._blocks = blocks
        self._layout = blocks.cache.layout
        self._stock_add = stock_add

    @cached_property
    def _draft_slots(self) -> int:
        return int(self._scheduler.num_lookahead_tokens + self._scheduler.num_spec_tokens)

    @cached_property
    def _overrun(self) -> int:
        """An asynchronous pipeline plans steps past `max_tokens`, before it has heard of the earlier ones."""
        config = self._scheduler.vllm_config
        steps = config.parallel_config.pipeline_parallel_size - 1
        is_ahead = bool(config.scheduler_config.async_scheduling)
        return int(is_ahead * steps * (1 + self._scheduler.num_spec_tokens))

    def worst_case(self, request: Any) -> int:
        return self._layout.to_run(self._slots(self._longest(request)))

    def growth(self, visit: Visit) -> int:
        job = cast(Job, visit)
        request = job.request
        tokens = request.num_tokens + request.num_output_placeholders
        if not any(held := self._blocks.held(job)):
            shared = self._shared(job)
            held = [shared // group.block_size * (group.kind == "full") for group in self._layout.groups]
        return self._layout.to_run(self._slots(min(tokens, self._longest(request))), held)

    def free_seats(self) -> int:
        return int(self._scheduler.max_num_active_reqs - len(self._scheduler.running))

    def start(self, visit: Visit) -> None:
        request = cast(Job, visit).request
        if request.request_id in self._scheduler.requests:
            self._scheduler._enqueue_waiting_request(request)
        else:
            self._stock_add(request)

    def suspend(self, visit: Visit) -> None:
        scheduler, request = self._scheduler, cast(Job, visit).request
        if request.status == RequestStatus.RUNNING:
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic())
        scheduler.waiting.remove_requests([request])
        scheduler.deferred_waiting.discard(request)

    def refuse(self, visits: Sequence[Visit], why: QueueRefusal) -> None:
        jobs = cast(Sequence[Job], visits)
        self.refused += [(job, why) for job in jobs]
        names = [job.request.request_id for job in jobs]
        self._scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED)

    def _longest(self, request: Any) -> int:
        return int(request.num_prompt_tokens + request.max_tokens + self._overrun)

    def _slots(self, tokens: int) -> int:
        return int(min(tokens + self._draft_slots, self._scheduler.max_model_len))

    def _shared(self, job: Job) -> int:
        """Leading tokens that it will hit and that cost its account nothing: public, or already running."""
        request, cache, layout = job.request, self._blocks.cache, self._layout
        if not self._scheduler.kv_cache_manager.prefix_cache_lookup_enabled(request):
            return 0
        hashes = self._blocks.hashes(request)
        most = min((request.num_tokens - 1) // cache.block_size, len(hashes))
        public = shared = len(job.public_path(cache.public))
        for other in cast(dict[Job, None], job.account.active):
            theirs = self._blocks.hashes(other.request)
            end = min(most, self._blocks.cached(other), len(theirs))
            if end > shared and other.public_blocks <= job.public_blocks:
                shared = _common_length(hashes, theirs, shared, end)
        if shared > public and not self._blocks.is_stop(job, shared):
            shared = public
        if shared > most and layout.has_checkpoints:
            return 0
        return int(max(min(shared, most) * cache.block_size - layout.recomputed, 0))


def _common_length(ours: list[bytes], theirs: list[bytes], start: int, end: int) -> int:
    if ours[start] != theirs[start]:
        return start
    return bisect_left(range(end), True, start, key=lambda index: ours[index] != theirs[index])
