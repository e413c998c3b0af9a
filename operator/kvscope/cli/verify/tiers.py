"""The check of a cache tier. A header has the pod drop the caller's own nearer copies of a prompt."""

import itertools
import time

from kvscope.cli.verify.checks import CheckResult, compare_logprobs
from kvscope.cli.verify.credentials import Callers, Credential
from kvscope.cli.verify.replica import Completion
from kvscope.cli.verify.session import Session, Warmed

_PROMPTS = 3
_PAUSES = {"memory": (0, 1, 3), "disk": (1.5, 3, 6)}
"""Seconds before each try: a copy lags the request that it is made for."""


def tier(
    session: Session, name: str, *, callers: Callers, may_be_closed: bool, dtype: str, tolerance: float
) -> CheckResult:
    """`may_be_closed` says that some caller's `retention.maxTier` could keep it out of this tier."""
    check = f"{name}-tier"
    # A server that never sees the header would serve every prompt from its device, and seem to pass.
    if not session.replica.refuses_tier(callers.separate[0], "none"):
        summary = "the server ignores Cache-Control: kvscope-tier; let a gateway pass that header on"
        return CheckResult(check, "inconclusive", summary)
    if session.replica.refuses_tier(callers.separate[0], name):
        return CheckResult(check, "fail", f"the pod has no {name} tier; kvscope status says if it is off")
    runs: dict[Credential, list[Warmed]] = {}
    leaks = []
    for owner in callers.separate:
        for _ in range(_PROMPTS):
            [prompt] = session.prompts(1)
            first = session.warm(owner, prompt, logprobs=True).first
            if not (returned := _from_tier(session, owner, prompt, name)):
                break
            runs.setdefault(owner, []).append(Warmed(first, returned))
            for other in (each for each in callers.separate if each != owner):
                if cached := session.replica.ask(other, prompt, tier=name).cached:
                    leaks.append(f"{other.name} reused {cached:,} tokens of {owner.name}")
    if leaks:
        return CheckResult(check, "fail", leaks[0], {"hits": len(leaks)})

    if lost := [caller.name for caller in runs if len(runs[caller]) < _PROMPTS]:
        return CheckResult(check, "fail", f"only some prompts of {lost[0]} returned from {name}")
    kept_out = ", ".join(caller.name for caller in callers.separate if caller not in runs)
    if kept_out and not may_be_closed:
        summary = f"no prompt of {kept_out} returned from {name}; see kvscope status, and budget.offload"
        return CheckResult(check, "fail", summary)
    every = list(itertools.chain(*runs.values()))
    answers = compare_logprobs(every, dtype=dtype, tolerance=tolerance) if every else None
    # A caller that is kept out of the tier might not look there, so its miss proves nothing.
    if answers is None or (len(runs) < 2 and answers.verdict != "fail"):
        summary = f"no prompt of {kept_out} returned from {name}; give two whose retention.maxTier allows it"
        return CheckResult(check, "inconclusive", summary)
    least = min(run.last.cached or 0 for run in every)
    figures = {"prompts": len(every), "cachedTokens": least, "hits": 0, **answers.figures}
    summary = f"{len(every)} prompts returned for their owners alone; {answers.summary}"
    summary += f"; none of {kept_out} did, as retention.maxTier may ask" if kept_out else ""
    return CheckResult(check, answers.verdict, summary, figures)


def _from_tier(session: Session, caller: Credential, prompt: str, name: str) -> Completion | None:
    """A try that misses computes the prompt again, which starts another copy."""
    for pause in _PAUSES[name]:
        time.sleep(pause)
        if (answer := session.replica.ask(caller, prompt, logprobs=True, tier=name)).cached:
            return answer
    return None
