"""Five weeks of pods that roll, restart and go unscraped, as a real Prometheus and their logs hold them."""

import csv
import io
import json
import random
import subprocess
from collections import Counter, defaultdict
from datetime import UTC, datetime

import httpx2
import pytest

from kvscope.sandbox.installs import conda_programs
from kvscope.sandbox.processes import Process, answers, free_port
from tests.support.cli import kvscope
from tests.support.debian import debian_program

HOUR, DAY = 3600, 86400
ORIGIN = datetime(2025, 3, 1, tzinfo=UTC).timestamp()
SINCE, UNTIL = ORIGIN + 3 * DAY, ORIGIN + 33 * DAY
TENANTS = ["acme", "007", "may-1", "rare"]
# A pod and the days of one life of its engine. Several lives under one name are restarts.
LIVES = [("old", 0, 9), ("new", 9, 35), ("early", 1, 2), ("late", 34, 35), ("twice", 2, 6)]
LIVES += [("flaky", 1, 2.96), ("flaky", 2.97, 5), ("flaky", 5, 5.1), ("flaky", 5.1, 12)]


def iso(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat()


def record(moment=SINCE + 1, pod="chat-0", **fields):
    about = {"time": iso(moment), "pod": pod, "namespace": "llm", "cache_namespace": "chat"}
    request = {"event": "kvscope.request", "request_id": "same", "tenant": "acme", "prompt_tokens": 10}
    return json.dumps(about | request | {"output_tokens": 1} | fields, separators=(",", ":"))


class History:
    def __init__(self):
        self.samples, self.log, self.events = defaultdict(list), [], []
        self._random = random.Random(0)
        for life in LIVES:
            self._live(*life)

    def _live(self, pod, first, last):
        born, counters = ORIGIN + first * DAY, Counter()
        for scrape in range(int(born // HOUR + 1) * HOUR, int(ORIGIN + last * DAY) + 1, HOUR):
            tenant = self._random.choices(TENANTS, [50, 20, 20, 1])[0]
            prompt, output, held = (self._random.randrange(1, 5000) for _ in range(3))
            cached, reason = self._random.randrange(prompt), self._random.choice(["cold", "diverged"])
            who, scope = f'tenant="{tenant}",adapter=""', self._random.choice(["tenant/acme", "group/pair"])
            counters["requests", f'{who},reason="{reason}"'] += 1
            counters["recomputed_tokens", f'{who},reason="{reason}"'] += prompt - cached
            counters["reused_tokens", f'{who},source="private"'] += cached
            counters["output_tokens", who] += output
            counters["held_token_seconds", f'scope="{scope}"'] += held * HOUR
            tokens = {"prompt_tokens": prompt, "matched_tokens": cached, "output_tokens": output}
            self.log.append(record(scrape - 1, pod, tenant=tenant, **tokens))
            interval = {"seconds": 300, "scope": scope, "token_seconds": held * HOUR}
            self.log.append(record(scrape, pod, event="kvscope.held", **interval))
            used = {"requests": 1, "promptTokens": prompt, "cachedTokens": cached, "outputTokens": output}
            self.events += [
                (scrape, tenant, used),
                (scrape, scope.partition("/")[2], {"heldTokenHours": held}),
            ]
            for job in ("one", "two") if pod == "twice" else ("one",):
                target = f'namespace="llm",cache_namespace="chat",pod="{pod}",job="{job}"'
                self.samples[f"process_start_time_seconds{{{target}}}"].append((born, scrape))
                for (name, labels), value in counters.items():
                    self.samples[f"kvscope_{name}_total{{{target},{labels}}}"].append((value, scrape))

    def truth(self, since, until):
        sums = defaultdict(Counter)
        for moment, name, used in self.events:
            if since < moment <= until:
                sums[name].update(used)
        return {name: +used for name, used in sums.items()}


@pytest.fixture(scope="module")
def history():
    return History()


@pytest.fixture(scope="module")
def prometheus(history, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    lines = (f"{name} {value} {at}\n" for name, samples in history.samples.items() for value, at in samples)
    (folder / "samples").write_text("".join(lines) + "# EOF\n")
    fill = ["tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=2000h", "samples", "data"]
    promtool = debian_program("prometheus", "promtool")
    subprocess.run([*promtool, *fill], cwd=folder, check=True, capture_output=True)
    (folder / "prometheus.yml").write_text("{}")
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--web.listen-address={address}", "--storage.tsdb.retention.time=100y"]
    with Process(
        [conda_programs("prometheus") / "prometheus", *flags], log=folder / "log", cwd=folder
    ) as run:
        run.wait_until(lambda: answers(f"http://{address}/-/ready"))
        yield f"http://{address}"


def usage(*source, since=SINCE, until=UNTIL, **options):
    return kvscope("usage", "--since", iso(since), "--until", iso(until), *source, **options)


def sums(*source, **options):
    report = json.loads(usage(*source, "-o", "json", **options).stdout)
    numbers = {
        row["tenant"] or row["group"]: +Counter({k: v for k, v in row.items() if isinstance(v, (int, float))})
        for row in report["usage"]
    }
    return numbers, report["warnings"]


@pytest.mark.parametrize(("first", "last"), [(3, 33), (5, 9), (9, 9.25), (33, 36)])
def test_both_sources_are_exact(history, prometheus, first, last):
    period = {"since": ORIGIN + first * DAY, "until": ORIGIN + last * DAY}
    expected = (history.truth(**period), [])
    assert sums("--prometheus", prometheus, **period) == expected
    assert sums("-f", "-", stdin="\n".join(history.log), **period) == expected


def test_increase_would_not_be(history, prometheus):
    query = 'sum(increase(kvscope_output_tokens_total{job="one",tenant="rare"}[30d]))'
    answer = httpx2.get(f"{prometheus}/api/v1/query", params={"query": query, "time": UNTIL}, trust_env=False)
    increase = float(answer.json()["data"]["result"][0]["value"][1])
    assert increase < 0.95 * history.truth(SINCE, UNTIL)["rare"]["outputTokens"]


def test_a_period_that_prometheus_does_not_cover_gets_a_warning(history, prometheus, monkeypatch):
    found, (warning,) = sums("--prometheus", prometheus, since=ORIGIN - DAY)
    assert found == history.truth(0, UNTIL) and "retention" in warning
    # As if it had been down for the hour before: what came earlier must not be billed.
    monkeypatch.setattr("kvscope.cli.usage.prometheus.LOOKBACK", 60)
    found, (warning,) = sums("--prometheus", prometheus, since=ORIGIN + 20 * DAY + 600)
    truth = history.truth(ORIGIN + 20 * DAY, UNTIL)["acme"]["requests"]
    assert truth - 2 <= found["acme"]["requests"] <= truth and "pod new ran at" in warning


def test_names_select_and_stay_text(history, prometheus, monkeypatch):
    monkeypatch.setenv("KVSCOPE_PROMETHEUS", prometheus)
    assert sums("chat", "-n", "llm")[0] == history.truth(SINCE, UNTIL)
    for hostile in ('llm",namespace=~".*', "\\", "😀"):
        assert "check -n and NAME" in usage("-n", hostile, code=1).stderr
    assert "group/pair" in usage().stdout


def test_a_spreadsheet_reads_every_name_as_text():
    names = ["=1+1", "-2", "007", "1e5", "@sum", "acme", "marketing-2", "may-1", "true", 'x,"\n[red]']
    log = "\n".join(record(tenant=name, request_id=str(n)) for n, name in enumerate(names))
    rows = csv.DictReader(io.StringIO(usage("-f", "-", "-o", "csv", stdin=log).stdout))
    assert {row["tenant"] for row in rows} == {
        *("'=1+1", "'-2", "'007", "'1e5", "'@sum", "acme", "marketing-2", "'may-1", "'true", 'x,"\\n[red]')
    }
    assert sums("-f", "-", stdin=log)[0].keys() == set(names)
    assert 'x,"\\n[red]' in usage("-f", "-", stdin=log).stdout


def test_logs_as_people_save_them_count_each_record_once(tmp_path):
    one, two = record(), record(engine_request_id="other")
    (tmp_path / "windows.log").write_bytes(f"\ufeff{one}\r\n\r\nINFO started\r\n".encode())
    (tmp_path / "kubectl.log").write_text(
        f"[pod/chat-0/engine] {iso(SINCE)} {one}\n{iso(SINCE)} stdout F {two}"
    )
    (tmp_path / "shipped.log").write_text(json.dumps(json.loads(two), sort_keys=True))
    assert sums("-f", tmp_path) == ({"acme": {"requests": 2, "promptTokens": 20, "outputTokens": 2}}, [])


def test_what_cannot_be_counted_is_said():
    quoted = f"(APIServer pid=1) WARNING {record(tenant='forged')}"
    log = [record(output_tokens=None), record()[:-9], record(prompt_tokens=-5), quoted]
    found, warnings = sums("-f", "-", stdin="\n".join(log))
    assert found == {"acme": {"requests": 1, "promptTokens": 10}}
    assert "2 damaged records, from line 2" in warnings[0] and "of 1 request are missing" in warnings[1]


def test_cache_held_across_the_start_counts_in_part():
    held = record(SINCE + 100, event="kvscope.held", seconds=400, scope="tenant/a", token_seconds=4 * HOUR)
    assert sums("-f", "-", stdin=held)[0] == {"a": {"heldTokenHours": 1}}


def test_bad_input_is_one_line_with_a_remedy(prometheus, monkeypatch):
    def error(*arguments, code=2, **options):
        (line,) = kvscope("usage", *arguments, code=code, **options).stderr.splitlines()
        return line

    monkeypatch.delenv("KVSCOPE_PROMETHEUS", raising=False)
    assert "name a source" in error()
    assert "such as 30d" in error("--since", "last month", "-f", "-")
    assert "before both" in error("--since", "1d", "--until", "2d", "-f", "-")
    assert "no record was found" in error("-f", "-", stdin="INFO started\n", code=1)
    assert "line 1: longer than" in error("-f", "/dev/zero")
    assert "must be a URL" in error("--prometheus", "prometheus")
    assert "not as Prometheus does" in error("--prometheus", f"{prometheus}/nowhere")
    assert "hunter2" not in error("--prometheus", f"{prometheus.replace('//', '//me:hunter2@')}/nowhere")
    monkeypatch.setenv("KVSCOPE_PROMETHEUS_TOKEN", "hunter2\nmore")
    assert "hunter2" not in error("--prometheus", prometheus)
