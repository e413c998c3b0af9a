"""Stands in for vLLM's queue of waiting requests, which keeps its place in vLLM's own metrics."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from kvscope_runtime.cache.shares import FairQueue
from kvscope_runtime.vllm_bridge.engine_core.job import Job


class Waiting:
    def __init__(self, queue: FairQueue, jobs: Mapping[str, Job]) -> None:
        self.offered: Job | None = None
        """What vLLM looked at last and did not take, most often for lack of blocks."""
        self._queue = queue
        self._jobs = jobs

    def __bool__(self) -> bool:
        return self._queue.length > 0 and self._queue.has_turns()

    def __len__(self) -> int:
        return self._queue.length

    def __iter__(self) -> Iterator[Any]:
        return (cast(Job, visit).request for visit in self._queue)

    def add_request(self, request: Any) -> None:
        self._queue.add(self._jobs[request.request_id])

    def prepend_request(self, request: Any) -> None:
        self._queue.add(self._jobs[request.request_id], first=True)

    def prepend_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.prepend_request(request)

    def peek_request(self) -> Any:
        self.offered = cast(Job, self._queue.peek())
        return self.offered.request

    def pop_request(self) -> Any:
        """vLLM pops only what it has just peeked at: to start it, or to pass it over."""
        job, self.offered = self.offered or cast(Job, self._queue.peek()), None
        self._queue.pop(job, cost=job.request.num_tokens - job.hit_tokens if job.hit else 0)
        return job.request

    def remove_request(self, request: Any) -> None:
        self.remove_requests([request])

    def remove_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            if job := self._jobs.get(request.request_id):
                self._queue.discard(job)
