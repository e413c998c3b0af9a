"""Proves on the running engine, before the pod is Ready, that it isolates and that every hook fires.

Two locks keep scopes apart, and each would hide a fault in the other. So each is tried by itself: a salt must
miss without the owner check's help, and the owner check must stop a request that has another's salt.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from kvscope_runtime.contract import engine_releases, features
from kvscope_runtime.contract.engine import SELF_TEST, MissingHook, Stamp, features_lost
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.access.salts import random_salt
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.engine import Engine, EngineError

# Speculative decoding gives back the last matched block, and the last token is always computed.
_BLOCKS = 3
_MOST_LISTED = 20

logger = logging.getLogger(__name__)


class HookProof(Protocol):
    async def missing_hooks(self, *, hit: bool, explained: bool) -> list[MissingHook]:
        """Given whether the prompts so far had a hit, and an outcome."""

    async def start_over(self, without: Sequence[MissingHook]) -> None:
        """Empties the cache and its counters, and takes these hooks out."""


@dataclass(frozen=True)
class _Trial:
    hit: bool
    explained: bool
    fault: str | None


async def run(
    pod: PodState, engine: Engine, proof: HookProof, *, version: str, undecided: Sequence[str]
) -> None:
    """A hook that half works can spoil the trial, so it is repeated without those that are missing."""
    missing: dict[str, MissingHook] = {}
    while True:
        trial, before = await _try_ranks(engine), len(missing)
        for hook in await proof.missing_hooks(hit=trial.hit, explained=trial.explained):
            if not hook.features:
                raise _failed(version, str(hook))
            missing.setdefault(hook.name, hook)
        await proof.start_over(list(missing.values()))
        if len(missing) == before:
            break
    if trial.fault:
        raise _failed(version, trial.fault)

    disabled = features_lost(missing.values())
    for feature, why in disabled.items():
        logger.warning("%s is off. %s", feature, why)
    if not engine.caches_prefixes:
        disabled[features.PREFIX_CACHE] = "vLLM does not cache prefixes for this model."
    pod.abilities.engine_version = version
    pod.abilities.disabled = disabled
    pod.abilities.missing_hooks = tuple(missing)
    pod.abilities.unreviewed = (
        None if engine_releases.is_reviewed(version) else _unreviewed(version, undecided)
    )


async def _try_ranks(engine: Engine) -> _Trial:
    """Each rank has its own pool, scheduler and hooks."""
    trials = [await _try_scopes(engine, rank) for rank in range(engine.ranks)]
    faults = (
        f"on rank {rank}, {trial.fault}" if engine.ranks > 1 else trial.fault
        for rank, trial in enumerate(trials)
        if trial.fault
    )
    return _Trial(any(t.hit for t in trials), all(t.explained for t in trials), next(faults, None))


async def _try_scopes(engine: Engine, rank: int) -> _Trial:
    compute = partial(engine.compute, rank=rank)
    wanted = _BLOCKS * (await engine.stats()).block_size + 1
    prompt = [1 + position % 64 for position in range(min(wanted, engine.max_model_len - 1))]
    one, other = (Stamp(random_salt(), SELF_TEST + name, generation="", caller=name) for name in "ab")

    first = await compute(prompt, one)
    repeated = (await compute(prompt, one)).cached_tokens
    stats = await engine.stats()
    crossed = (await compute(prompt, other)).cached_tokens
    stopped = (await engine.stats()).owner_mismatches - stats.owner_mismatches
    stolen = (await compute(prompt, replace(other, salt=one.salt))).cached_tokens
    # Without a hit, a miss proves nothing. But some pooling tasks never read the cache.
    must_hit = engine.generates and engine.caches_prefixes and len(prompt) == wanted
    faults = {
        f"a prompt reused {crossed} tokens of another scope": crossed,
        "the engine ignores salts, and only the owner check kept two scopes apart": stopped,
        f"a prompt with another scope's salt reused {stolen} tokens, past the owner check": stolen,
        "a repeated prompt reused nothing in its own scope": must_hit and not repeated,
        "the engine ran a request that had not passed the gate": await _runs_unstamped(engine, prompt),
    }
    fault = next((fault for fault, found in faults.items() if found), None)
    return _Trial(hit=bool(repeated), explained=first.explained, fault=fault)


async def _runs_unstamped(engine: Engine, prompt: list[int]) -> bool:
    try:
        await engine.compute(prompt, None, rank=0)
    except EngineError:
        return False
    return True


def _unreviewed(version: str, undecided: Sequence[str]) -> str:
    message = f"vLLM {version} is newer than {engine_releases.SUPPORTED}, which this runtime was reviewed for"
    if undecided:
        more = f" and {len(undecided) - _MOST_LISTED} more" if len(undecided) > _MOST_LISTED else ""
        message += f"; the pod refuses {', '.join(undecided[:_MOST_LISTED])}{more}"
    return f"{message}. The self-test passed. {engine_releases.REMEDY}"


def _failed(version: str, finding: str) -> Unfit:
    return Unfit(f"The self-test failed on vLLM {version}: {finding}. {engine_releases.REMEDY}")
