"""Runs every check on every server, and reports."""

import ssl
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvscope.cli.output import line
from kvscope.cli.verify import checks, tiers
from kvscope.cli.verify.checks import CheckResult, Verdict
from kvscope.cli.verify.credentials import Callers
from kvscope.cli.verify.replica import Endpoint, Replica
from kvscope.cli.verify.session import Session

FALSE_ALARM_RATE = 0.001
"""Of the timing check, for a whole run however many servers it covers."""

# Batching alone moves a bfloat16 logprob by up to 0.25, and float16 has three more bits.
TOLERANCES = {"float32": 1e-3, "float16": 0.06, "bfloat16": 0.5}
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}
_STYLES: dict[Verdict, str] = {"pass": "green", "fail": "bold red", "inconclusive": "yellow"}


@dataclass(frozen=True)
class Options:
    model: str | None
    dtype: str
    tolerance: float | None
    prompt_tokens: int
    trials: int
    pools: int
    closed_tiers: frozenset[str]
    """Those that a caller's policy may keep it out of."""
    timeout: float
    tls: ssl.SSLContext


@dataclass(frozen=True)
class Result:
    target: str
    model: str | None
    findings: tuple[CheckResult, ...]


def verify(
    targets: Sequence[AbstractContextManager[Endpoint]],
    callers: Callers,
    options: Options,
    *,
    on_trial: Callable[[], None],
) -> list[Result]:
    """One server at a time, so that the client's own work does not blur the times."""
    confidence = 1 - FALSE_ALARM_RATE / len(targets)
    dtype = options.dtype if options.dtype in TOLERANCES else "bfloat16"  # `auto` may be the coarsest.
    tolerance = TOLERANCES[dtype] if options.tolerance is None else options.tolerance
    tier = partial(tiers.tier, callers=callers, dtype=dtype, tolerance=tolerance)
    results = []
    for reach in targets:
        with (
            reach as target,
            closing(
                Replica(target, model=options.model, tls=options.tls, timeout=options.timeout)
            ) as replica,
        ):
            session = Session(
                replica, callers.separate[0], prompt_tokens=options.prompt_tokens, pools=options.pools
            )
            findings = (
                checks.own_scope(session, callers),
                checks.cross_scope(session, callers),
                checks.logprobs(session, callers.separate[0], dtype=dtype, tolerance=tolerance),
                checks.timing(
                    session, callers, trials=options.trials, confidence=confidence, on_trial=on_trial
                ),
                *(tier(session, name, may_be_closed=name in options.closed_tiers) for name in target.tiers),
            )
        results.append(Result(target.name, replica.model, findings))
    return results


def verify_router(
    pods: Sequence[AbstractContextManager[Endpoint]], callers: Callers, options: Options
) -> Result:
    """Each pod was held to the boundary by itself, whichever way a request comes. What is left is reuse."""
    if not pods:
        absent = CheckResult("affinity", "inconclusive", "none of its pods is Ready; see kvscope status")
        return Result("router", options.model, (absent,))
    connect = partial(Replica, model=options.model, tls=options.tls, timeout=options.timeout)
    with ExitStack() as stack:
        replicas = [stack.enter_context(closing(connect(stack.enter_context(pod)))) for pod in pods]
        sessions = [
            Session(each, callers.separate[0], prompt_tokens=options.prompt_tokens) for each in replicas
        ]
        return Result("router", replicas[0].model, (checks.affinity(sessions, callers),))


def verdict_of(results: Iterable[Result]) -> Verdict:
    verdicts = {finding.verdict for result in results for finding in result.findings}
    return "fail" if "fail" in verdicts else "inconclusive" if "inconclusive" in verdicts else "pass"


def as_json(results: Sequence[Result]) -> dict[str, Any]:
    def check(finding: CheckResult) -> dict[str, Any]:
        return {"verdict": finding.verdict, "summary": finding.summary, **finding.figures}

    return {
        "verdict": verdict_of(results),
        "targets": [
            {"name": each.target, "model": each.model, "checks": {f.check: check(f) for f in each.findings}}
            for each in results
        ],
    }


def print_table(results: Sequence[Result]) -> None:
    console = Console()
    for result in results:
        console.print(line((f"{result.target}, model {result.model}", "bold")))
        table = Table(box=None, show_header=False)
        for finding in result.findings:
            table.add_row(
                Text(finding.verdict, _STYLES[finding.verdict]), finding.check, Text(finding.summary)
            )
        console.print(table)
    verdict = verdict_of(results)
    console.print(Text.assemble("Verdict: ", (verdict, _STYLES[verdict])))
