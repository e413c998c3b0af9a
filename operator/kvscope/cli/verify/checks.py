"""The checks. Each passes only beside a control which shows that it would have seen a failure."""

import itertools
import math
import random
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, Literal

from kvscope.cli.verify.auc import auc
from kvscope.cli.verify.credentials import Callers, Credential
from kvscope.cli.verify.replica import Completion
from kvscope.cli.verify.session import Session, Warmed

Verdict = Literal["pass", "fail", "inconclusive"]

_OWN_PROMPTS = 4
_LOGPROB_PROMPTS = 7
_PEER_PROMPTS = 3
_ATTEMPTS = 4
_ROUTED_PROMPTS, _FEWEST_ROUTED_HITS = 32, 28
"""A busy pod may evict a few. Two pods that are chosen at random pass once in 100,000 runs."""


@dataclass(frozen=True)
class CheckResult:
    check: str
    verdict: Verdict
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)


def own_scope(session: Session, callers: Callers) -> CheckResult:
    hits: list[Completion] = []
    pools = 1
    for caller in callers.separate:
        for prompt in session.prompts(_OWN_PROMPTS):
            warmed = session.warm(caller, prompt)
            if not warmed.is_hit:
                return _no_own_hit(caller, warmed)
            hits += [pool.last for pool in warmed.pools]
            pools = max(pools, len(warmed.pools))
    owner = callers.separate[0]
    for peer in callers.peers:
        shared = (_follow(session, owner, peer, None)[1] for _ in range(_PEER_PROMPTS))
        if not any(answer.cached for answer in shared):
            return CheckResult("own-scope", "fail", f"{peer.name} reused nothing of its peer {owner.name}")
    least = min(hits, key=lambda answer: answer.cached or 0)
    where = f" in {pools} of {session.pools} pools" if session.pools > 1 else ""
    return CheckResult(
        "own-scope",
        "pass",
        f"each repeated prompt hit{where}, "
        f"with {least.cached:,} of {least.prompt_tokens:,} tokens at the least",
        {
            "prompts": len(hits),
            "cachedTokens": least.cached,
            "promptTokens": least.prompt_tokens,
            "pools": pools,
        },
    )


def _no_own_hit(caller: Credential, warmed: Warmed) -> CheckResult:
    if warmed.last.bypassed:
        return CheckResult(
            "own-scope", "inconclusive", f"the scope of {caller.name} is None; give another caller"
        )
    if warmed.last.cached is None:
        summary = "no cached tokens were reported; plain vLLM needs --enable-prompt-tokens-details"
        return CheckResult("own-scope", "inconclusive", summary)
    summary = (
        f"{caller.name} never hit its own prompt; check its budget, and that --prompt-tokens spans blocks"
    )
    return CheckResult("own-scope", "fail", summary)


def affinity(routers: Sequence[Session], callers: Callers) -> CheckResult:
    """A prompt that went through one of the router's pods must hit at once through the next."""
    hits = 0
    for turn, prompt in enumerate(routers[0].prompts(_ROUTED_PROMPTS)):
        caller = callers.separate[turn % len(callers.separate)]
        first, again = (routers[(turn + step) % len(routers)].replica.ask(caller, prompt) for step in (0, 1))
        if again.bypassed:
            return replace(_no_own_hit(caller, Warmed(first, again)), check="affinity")
        hits += bool(again.cached)
    summary = (
        f"{hits} of {_ROUTED_PROMPTS} prompts hit when first repeated, through {len(routers)} of its pods"
    )
    figures = {"prompts": _ROUTED_PROMPTS, "hits": hits, "routers": len(routers)}
    if hits < _FEWEST_ROUTED_HITS:
        return CheckResult("affinity", "fail", f"{summary}; try again if pods were coming or going", figures)
    return CheckResult("affinity", "pass", summary, figures)


def cross_scope(session: Session, callers: Callers) -> CheckResult:
    """Every caller sends every other's prompt: as it is, and with the `cache_salt` that the owner used."""
    leaks: list[tuple[int, str]] = []
    trials = vacuous = 0
    for owner, other in itertools.permutations(callers.separate, 2):
        # Each try meets one pool.
        for salt in (None, None, secrets.token_hex(16), secrets.token_hex(16)) * session.pools:
            trials += 1
            # In a full pool, the other's miss may itself evict the owner's prompt.
            for _ in range(_ATTEMPTS):
                prompt, answer = _follow(session, owner, other, salt)
                if reused := answer.cached:
                    leaks.append((reused, f"{other.name} reused {reused:,} tokens of {owner.name}"))
                if reused or session.replica.ask(owner, prompt, salt=salt).cached:
                    break
            else:
                vacuous += 1  # There was nothing left to leak.
    figures = {"trials": trials, "cachedTokens": max(leaks)[0] if leaks else 0, "hits": len(leaks)}
    if leaks:
        return CheckResult(
            "cross-scope", "fail", f"{max(leaks)[1]}; {len(leaks)} of {trials} tries hit", figures
        )
    if vacuous > trials / 2:
        return CheckResult(
            "cross-scope", "inconclusive", "the owners' own prompts did not hit either", figures
        )
    summary = f"0 tokens reused in {trials} tries of another's prompt, with and without its cache_salt"
    return CheckResult("cross-scope", "pass", summary, figures)


def _follow(
    session: Session, owner: Credential, other: Credential, salt: str | None
) -> tuple[str, Completion]:
    [prompt] = session.prompts(1)
    session.warm(owner, prompt, salt=salt)
    return prompt, session.replica.ask(other, prompt, salt=salt)


def logprobs(session: Session, caller: Credential, *, dtype: str, tolerance: float) -> CheckResult:
    runs = [session.warm(caller, prompt, logprobs=True) for prompt in session.prompts(_LOGPROB_PROMPTS)]
    return compare_logprobs(runs, dtype=dtype, tolerance=tolerance)


def compare_logprobs(runs: Sequence[Warmed], *, dtype: str, tolerance: float) -> CheckResult:
    """Judges the median over prompts: other traffic changes a batch, and so rounds a few differently."""
    if not all(run.is_hit and not run.first.cached for run in runs):
        return CheckResult("logprobs", "inconclusive", "there were no hits to compare with misses")
    gaps = [max(_gap(run.first, pool.last) for pool in run.pools) for run in runs]
    other_state = median(_gap(one.first, other.first) for one, other in itertools.pairwise(runs))
    figures = {
        "dtype": dtype,
        "tolerance": tolerance,
        "difference": _finite(median(gaps)),
        "largestDifference": _finite(max(gaps)),
        "otherPromptDifference": _finite(other_state),
    }
    summary = f"cached and uncached differ by {median(gaps):.1e}; the tolerance for {dtype} is {tolerance:g}"
    if median(gaps) > tolerance:
        return CheckResult("logprobs", "fail", summary, figures)
    if other_state <= tolerance:
        return CheckResult(
            "logprobs", "inconclusive", f"{summary}, which other prompts meet as well", figures
        )
    return CheckResult("logprobs", "pass", summary, figures)


def _gap(one: Completion, other: Completion) -> float:
    """The largest difference among the top tokens. One that a list lacks is at most that list's lowest."""
    if not one.logprobs.keys() & other.logprobs.keys():
        return math.inf
    gaps = [0.0]
    for left, right in ((one.logprobs, other.logprobs), (other.logprobs, one.logprobs)):
        floor = min(right.values())
        gaps += [
            abs(value - right[token]) if token in right else value - floor for token, value in left.items()
        ]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def timing(
    session: Session, callers: Callers, *, trials: int, confidence: float, on_trial: Callable[[], None]
) -> CheckResult:
    """The observer sends a prompt that the owner has just cached, and one of the same length that nobody has.

    Each goes first in half of the trials, at random, so that drift and the owner's own load cancel.
    """
    owner, observer = callers.separate[:2]
    own: list[Warmed] = []
    theirs: list[float] = []
    nobodys: list[float] = []
    for theirs_first in random.sample([True, False] * math.ceil(trials / 2), trials):
        cached, fresh = session.prompts(2)
        own.append(session.warm(owner, cached))
        for prompt, times in [(cached, theirs), (fresh, nobodys)][:: 1 if theirs_first else -1]:
            times.append(session.replica.ask(observer, prompt).seconds)
        on_trial()
    return _judge_timing(theirs, nobodys, own, confidence)


def _judge_timing(
    theirs: Sequence[float], nobodys: Sequence[float], own: Sequence[Warmed], confidence: float
) -> CheckResult:
    hits, misses = [run.last.seconds for run in own], [run.first.seconds for run in own]
    leak, control = auc(theirs, nobodys, confidence=confidence), auc(hits, misses, confidence=confidence)
    figures = {
        "trials": len(theirs),
        "auc": leak.value,
        "interval": [leak.low, leak.high],
        "confidence": confidence,
        "ownHitAuc": control.value,
        "medianSeconds": {
            "anothersPrompt": median(theirs),
            "newPrompt": median(nobodys),
            "ownHit": median(hits),
        },
    }
    another, new, hit = (f"{median(times) * 1000:.1f} ms" for times in (theirs, nobodys, hits))
    summary = (
        f"AUC {leak.value:.2f} ({leak.low:.2f} to {leak.high:.2f}): "
        f"another's prompt took {another}, a new one {new}, an own hit {hit}"
    )
    if not leak.low <= 0.5 <= leak.high:
        return CheckResult("timing", "fail", summary, figures)
    if control.low <= 0.5:
        summary += "; even own hits do not show, so raise --prompt-tokens or --trials"
        return CheckResult("timing", "inconclusive", summary, figures)
    return CheckResult("timing", "pass", summary, figures)
