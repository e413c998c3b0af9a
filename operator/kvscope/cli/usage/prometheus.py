"""Sums the pods' counters from Prometheus, to the token.

`increase()` would not do: it extrapolates, and misses all that a series had at its first sample, which is a
tenant's first requests on every pod. A counter only rises in one *life* of an engine's process, so usage is
its last value in the period, less its value when the period began.
"""

import json
import ssl
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import httpx2

from kvscope.cli.errors import NO, CliError
from kvscope.cli.usage.period import Period, stamp
from kvscope.cli.usage.tally import Payer, Quantity, Tally
from kvscope.plan.core.verdicts import listing

LOOKBACK = 3600.0
"""How old the last scrape before the period may be."""
_TIMEOUT = 300.0
_STARTED = "process_start_time_seconds"
_POD = ("namespace", "cache_namespace", "pod")
_OUTPUT = "kvscope_output_tokens_total"
_REQUESTS = "kvscope_requests_total"
_COUNTERS: dict[str, tuple[Quantity, ...]] = {
    _REQUESTS: ("requests",),
    "kvscope_reused_tokens_total": ("prompt", "cached"),
    "kvscope_recomputed_tokens_total": ("prompt",),
    _OUTPUT: ("output",),
    "kvscope_held_token_seconds_total": ("token-seconds",),
}
_OTHER = "(other)"

Pod = tuple[str, ...]
"""The values of `_POD`."""


class Prometheus:
    def __init__(self, url: str, *, headers: Mapping[str, str], trust: ssl.SSLContext | bool = True) -> None:
        try:
            address = httpx2.URL(url)
            self._http = httpx2.Client(base_url=address, headers=headers, verify=trust, timeout=_TIMEOUT)
        except (httpx2.InvalidURL, ValueError):
            raise CliError("--prometheus must be a URL, and each header plain ASCII") from None
        if address.scheme not in ("http", "https") or not address.host:
            raise CliError("--prometheus must be a URL such as http://localhost:9090")
        self.name = str(address.copy_with(userinfo=b"", query=None))

    def close(self) -> None:
        self._http.close()

    def query(self, text: str, *, at: float) -> list[dict[str, Any]]:
        try:
            response = self._http.post("api/v1/query", data={"query": text, "time": f"{at:.3f}"})
        except httpx2.HTTPError as error:
            # The message of a bad header would quote it.
            cause = "a header is not valid" if isinstance(error, httpx2.LocalProtocolError) else error
            raise CliError(f"no answer from {self.name} ({cause}); check --prometheus") from None
        if response.status_code in (401, 403):
            raise CliError(f"{self.name} answers {response.status_code}; set KVSCOPE_PROMETHEUS_TOKEN")
        try:
            answer = response.json()
            # Thanos and Mimir warn of a part that they could not read.
            if problem := answer.get("error") or "; ".join(answer.get("warnings") or ()):
                raise CliError(f"{self.name} gave no whole answer ({problem}); try a shorter period, or -n")
            return list(answer["data"]["result"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CliError(
                f"{self.name} answers {response.status_code}, and not as Prometheus does; "
                "give the URL under which /api/v1/query lies"
            ) from None


class _Lives(NamedTuple):
    """One life of each of some pods, and a stretch of time in which they had no other."""

    labels: str
    started: Mapping[Pod, float]
    after: float
    until: float


def tally_prometheus(
    server: Prometheus, period: Period, *, namespace: str | None, cache: str | None
) -> Tally:
    labels = _matchers({"namespace": namespace, "cache_namespace": cache}) or 'cache_namespace!=""'
    reader = _Reader(server, period)
    for lives in reader.lives(labels):
        reader.add(lives)
    reader.warn()
    return reader.tally


class _Reader:
    def __init__(self, server: Prometheus, period: Period) -> None:
        self.tally = Tally()
        self._server = server
        self._period = period
        self._known: set[Pod] = set()
        self._seen_at_start = False
        self._unseen_at_start: set[str] = set()
        self._without_output: set[str] = set()

    def lives(self, labels: str) -> Iterator[_Lives]:
        after, until = self._period.start - LOOKBACK, self._period.end
        first, last = (self._starts(function, labels, after, until) for function in ("min", "max"))
        if not last:
            raise CliError(
                f"{self._server.name} has no {_STARTED} of kvscope's pods in that period; check -n and NAME, "
                "and that it scrapes them as the chart's PodMonitor does",
                code=NO,
            )
        self._known = set(last)
        yield _Lives(labels, {pod: at for pod, at in last.items() if first.get(pod) == at}, after, until)
        for pod in (pod for pod, at in last.items() if first.get(pod) != at):
            own, scrapes = _matchers(dict(zip(_POD, pod, strict=True))), defaultdict(list)
            for series in self._server.query(f"{_STARTED}{_range(own, after, until)}", at=until):
                for time, started in series["values"]:
                    scrapes[float(started)].append(time)
            for started, times in scrapes.items():
                yield _Lives(own, {pod: started}, min(times) - 0.001, max(times))

    def add(self, lives: _Lives) -> None:
        labels, start = lives.labels, self._period.start
        if lives.until <= start:
            return
        inside = (max(lives.after, start), lives.until)
        seen = self._starts("max", labels, lives.after, start).keys() & lives.started.keys()
        unseen = {pod for pod, at in lives.started.items() if pod not in seen and at < start - LOOKBACK}
        self._seen_at_start |= bool(seen)
        served: dict[str, set[Pod]] = defaultdict(set)
        for metric, quantities in _COUNTERS.items():
            before = self._counts("last", metric, labels, lives.after, start) if seen else {}
            least = self._counts("min", metric, labels, *inside) if unseen else {}
            for key, value in self._counts("last", metric, labels, *inside).items():
                pod, payer = key
                if pod not in self._known:
                    raise CliError(f"{self._server.name} lacks {_STARTED} of pod {pod[-1]}; do not drop it")
                if pod in lives.started:
                    served[metric].add(pod)
                    for quantity in quantities:
                        baseline = (least if pod in unseen else before).get(key, 0)
                        self.tally.sums[payer][quantity] += value - baseline
        self._unseen_at_start |= {pod[-1] for pod in unseen & served[_REQUESTS]}
        self._without_output |= {pod[-1] for pod in served[_REQUESTS] - served[_OUTPUT]}

    def warn(self) -> None:
        warnings, start = self.tally.warnings, stamp(self._period.start)
        if self._unseen_at_start:
            warnings.append(
                f"pod {listing(sorted(self._unseen_at_start))} ran at {start}, but was not scraped in the "
                "hour before; what came before each series' first sample is left out"
            )
        elif not self._seen_at_start:
            warnings.append(f"Prometheus has no pod at {start}; if one ran then, its retention is too short")
        if self._without_output:
            warnings.append(
                f"pod {listing(sorted(self._without_output))} counts neither output tokens nor cache held; "
                "set spec.runtime.image of its CacheNamespace to a newer one"
            )
        if any(row.tenant == _OTHER for row in self.tally.rows()):
            warnings.append(
                f"a pod counts tenants past its first 1,000 as {_OTHER}; its records name them all"
            )

    def _starts(self, function: str, labels: str, after: float, until: float) -> dict[Pod, float]:
        if until <= after:
            return {}
        each_series = f"{function}_over_time({_STARTED}{_range(labels, after, until)})"
        text = f"{function} by ({','.join(_POD)}) ({each_series})"
        return {_pod(each): float(each["value"][1]) for each in self._server.query(text, at=until)}

    def _counts(
        self, function: str, metric: str, labels: str, after: float, until: float
    ) -> dict[tuple[Pod, Payer], float]:
        by = f"{','.join(_POD)},tenant,scope"
        each_series = f"{function}_over_time({metric}{_range(labels, after, until)})"
        # The inner step counts a pod once, even if two jobs or two replicas of Prometheus scrape it.
        text = f"sum by ({by}) (max by ({by},adapter,reason,source) ({each_series}))"
        counts = {}
        for each in self._server.query(text, at=until):
            pod, named = _pod(each), each["metric"]
            scope = f"tenant/{named['tenant']}" if "tenant" in named else named.get("scope", "")
            counts[pod, Payer.of_scope(pod[0], pod[1], scope)] = float(each["value"][1])
        return counts


def _pod(series: Mapping[str, Any]) -> Pod:
    return tuple(series["metric"].get(label, "") for label in _POD)


def _matchers(labels: Mapping[str, str | None]) -> str:
    """JSON's strings are PromQL's too."""
    return ",".join(
        f"{name}={json.dumps(value, ensure_ascii=False)}"
        for name, value in labels.items()
        if value is not None
    )


def _range(labels: str, after: float, until: float) -> str:
    return f"{{{labels}}}[{max(round((until - after) * 1000), 1)}ms]"
