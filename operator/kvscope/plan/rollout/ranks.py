"""What an `engine` with several data-parallel ranks may not say, and how many GPUs its pods need."""

import math
from collections.abc import Iterator

from kvscope.api.base import amount_of
from kvscope.api.cache_namespace import CacheNamespaceSpec
from kvscope.api.engine import EngineSpec, flag_name
from kvscope.plan.core.verdicts import Blocked, stalled
from kvscope.plan.rollout.flags import extra_flags, uses_of, value_of

_OWN_ADDRESS = "kvscope chooses where ranks meet, since they authenticate nobody"
_REFUSED_FLAGS = {
    "data-parallel-address": _OWN_ADDRESS,
    "data-parallel-rpc-port": _OWN_ADDRESS,
    "master-addr": _OWN_ADDRESS,
    "enable-fault-tolerance": "a pod serves with all of its ranks, or restarts",
}


def check(spec: CacheNamespaceSpec) -> None:
    for mistake in (*_mistakes(spec.engine), *_too_few_gpus(spec)):
        raise Blocked(stalled("InvalidSpec", mistake))


def _mistakes(engine: EngineSpec) -> Iterator[str]:
    if engine.data_parallel_size == 1:
        return
    flags = extra_flags(engine)
    if "data-parallel-size" in map(flag_name, engine.args):
        yield "spec.engine.args: remove --data-parallel-size, which contradicts spec.engine.dataParallelSize"
    for name, reason in _REFUSED_FLAGS.items():
        if uses_of(name, flags):
            yield f"spec.engine.args: remove --{name}: {reason}"
    if value_of("data-parallel-backend", flags) not in (None, "mp"):
        yield "spec.engine.args: remove --data-parallel-backend: ranks run as processes of the pod"
    if value_of("distributed-executor-backend", flags) not in (None, "mp", "uni"):
        yield "spec.engine.args: remove --distributed-executor-backend: ranks run as processes of the pod"
    for variable in engine.env:
        if variable.name.startswith("VLLM_DP_"):
            yield f"spec.engine.env: remove {variable.name}: vLLM numbers the ranks, and {_OWN_ADDRESS}"


def _too_few_gpus(spec: CacheNamespaceSpec) -> Iterator[str]:
    """A pod that names no GPU may run on CPUs, or get its devices from a claim."""
    engine = spec.engine
    if engine.data_parallel_size == engine.pipeline_parallel_size == engine.nodes == 1:
        return
    factors = {
        "dataParallelSize": engine.data_parallel_size,
        "tensorParallelSize": engine.tensor_parallel_size,
        "pipelineParallelSize": engine.pipeline_parallel_size,
    }
    needed = math.ceil(math.prod(factors.values()) / engine.nodes)
    product = " times ".join(f"{name} {size}" for name, size in factors.items() if size > 1)
    spread = f", over {engine.nodes} nodes" if engine.nodes > 1 else ""
    for name, amount in (spec.resources.requests | spec.resources.limits).items():
        if name.endswith("/gpu") and amount_of(amount) < needed:
            yield f"spec.resources: set {name} to {needed}, not {amount}: that is {product}{spread}"
