"""What an `engine` may not say when it has several stages, or spans several pods."""

from collections.abc import Iterator

from kvscope.api.engine import EngineSpec
from kvscope.plan.rollout.flags import extra_flags, uses_of, value_of

_RENDEZVOUS_FLAGS = ("master-addr", "master-port", "node-rank")


def mistakes(engine: EngineSpec) -> Iterator[str]:
    flags = extra_flags(engine)
    staged_twice = engine.pipeline_parallel_size > 1 or engine.nodes > 1
    if staged_twice and uses_of("pipeline-parallel-size", flags):
        yield "spec.engine.args: remove --pipeline-parallel-size, and set spec.engine.pipelineParallelSize"
    if engine.nodes == 1:
        return
    for name in _RENDEZVOUS_FLAGS:
        if uses_of(name, flags):
            yield f"spec.engine.args: remove --{name}: kvscope sets it for each pod of a group"
    if value_of("distributed-executor-backend", flags) not in (None, "mp"):
        yield "spec.engine.args: remove --distributed-executor-backend: several nodes run on vLLM's own, mp"
    if any(variable.name == "VLLM_HOST_IP" for variable in engine.env):
        yield "spec.engine.env: remove VLLM_HOST_IP: each pod of a group must give its own address"
