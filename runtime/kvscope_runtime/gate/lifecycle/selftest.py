"""Proves on the running engine that salting works, before the pod is Ready."""

from kvscope_runtime.contract.engine import Stamp
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.access.salts import random_salt
from kvscope_runtime.gate.sync.engine import Engine, EngineError

# Speculative decoding gives back the last matched block, and the last token is always computed.
_BLOCKS = 3


async def prove_salting(engine: Engine) -> None:
    """The scopes are in no policy, so the next one that the engine is given purges their blocks."""
    block_size = (await engine.stats()).block_size
    wanted = _BLOCKS * block_size + 1
    prompt = [1 + position % 64 for position in range(min(wanted, engine.max_model_len - 1))]
    one, other = (Stamp(random_salt(), f"self-test/{name}", generation="", caller=name) for name in "ab")

    await engine.compute(prompt, one)
    repeated = await engine.compute(prompt, one)
    if crossed := await engine.compute(prompt, other):
        raise _failed(f"a prompt reused {crossed} tokens of another scope")
    # Without a hit, the miss proves nothing. But some pooling tasks never read the cache.
    if not repeated and engine.generates and engine.caches_prefixes and len(prompt) == wanted:
        raise _failed("a repeated prompt reused nothing in its own scope")
    try:
        await engine.compute(prompt, None)
    except EngineError:
        return
    raise _failed("the engine ran a request that had not passed the gate")


def _failed(finding: str) -> Unfit:
    return Unfit(f"The salting self-test failed: {finding}. Use a supported vLLM image and its defaults.")
