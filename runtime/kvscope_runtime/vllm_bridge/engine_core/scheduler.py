"""vLLM's own scheduler, with kvscope's cache under it.

vLLM still plans each step. The subclass only tells the `supervisor` what happens, which leaves the blocks to
`blocks`, the waiting for budgets to `throttle` and the order of scopes to `turns`. An exception here ends the
engine, so nothing that a request can carry may cause one.
"""

import json
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus

from kvscope_runtime.gate.telemetry import redaction
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.engine_core import fit
from kvscope_runtime.vllm_bridge.engine_core.supervisor import Supervisor

_COMPUTED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class ScopedScheduler(Scheduler):  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> "ScopedScheduler":
        """Becomes asynchronous exactly where vLLM's own choice would be."""
        config = kwargs["vllm_config"] if "vllm_config" in kwargs else args[0]
        fit.check_config(config)
        return object.__new__(AsyncScopedScheduler if config.scheduler_config.async_scheduling else cls)

    def __init__(self, *args: Any, clock: Callable[[], float] = time.monotonic, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.kvscope_anew = partial(Supervisor, self, stock_add=super().add_request, clock=clock)
        self.kvscope = self.kvscope_anew()
        redaction.install()
        redaction.mute_native_warnings()

    def add_request(self, request: Any) -> None:
        if request.request_id in self.requests:
            super().add_request(request)  # More input for a resumable request.
        else:
            self.kvscope.arrive(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self.kvscope.before_step()
        plan = super().schedule(*args, **kwargs)
        self.kvscope.after_step(plan)
        return plan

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
        self.kvscope.endings.note(job)
        result = super()._free_request(request, *args, **kwargs)
        self.kvscope.leave(job)
        return result

    def get_num_unfinished_requests(self) -> int:
        """Keeps the engine stepping while requests are held back, unless it is paused."""
        unfinished: int = super().get_num_unfinished_requests()
        held_back = self.kvscope.admission.held_back
        return unfinished + held_back if held_back and self.pause_state.name == "UNPAUSED" else unfinished

    def has_requests(self) -> bool:
        """An idle engine takes empty steps to erase and to copy."""
        tiers = self.kvscope.tiers
        return bool(super().has_requests() or self.kvscope.eraser.due or (tiers and tiers.has_work))

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        self.kvscope.blocks.clear()
        done: bool = super().reset_prefix_cache(*args, **kwargs)
        self.kvscope.blocks.clear()  # vLLM may have preempted requests in order to succeed.
        return done


class AsyncScopedScheduler(ScopedScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


def control(core: Any, name: str, data: bytes) -> bytes:
    scheduler = core.scheduler
    if name == wire.STATS:  # The gate asks once a second, also of an idle engine.
        scheduler.kvscope.tend()
        return wire.CACHE_STATS.dump_json(scheduler.kvscope.stats())
    if name == wire.MISSING_HOOKS:
        return wire.HOOKS.dump_json(scheduler.kvscope.missing_hooks(json.loads(data)))
    if name == wire.ERASE:
        return json.dumps(list(scheduler.kvscope.sweep())).encode()
    if name == wire.CONFIGURE:
        scheduler.kvscope.configure(wire.decode_policy(data))
    elif name == wire.START_OVER and not scheduler.kvscope.jobs:
        scheduler.kvscope.patches.undo()
        scheduler.kvscope = scheduler.kvscope_anew(without=wire.HOOKS.validate_json(data))
    else:
        raise ValueError(f"the scheduler cannot {name} now")
    return b"null"


# vLLM lets the API server call any method of the engine core, between two steps.
setattr(EngineCore, wire.CONTROL_METHOD, control)
