"""The manual names all that the gate serves, refuses, records and counts."""

import re
from pathlib import Path

from kvscope_runtime import gate
from kvscope_runtime.contract.engine import CacheStats
from kvscope_runtime.gate.access import fields, routes

DOCS = Path(__file__).parents[3] / "docs" / "reference"


def missing(names, page):
    text = (DOCS / page).read_text()
    return [name for name in names if not re.search(rf"[` ]{re.escape(name)}`", text)]


def test_routes_fields_and_error_codes():
    source = "".join(path.read_text() for path in Path(gate.__file__).parent.rglob("*.py"))
    codes = set(re.findall(r'\(\s*(?:\d{3}|CLIENT_LEFT),\s*"(\w+)"', source))
    assert len(codes) > 15
    assert missing([*routes.ALLOWED, *fields.SCOPED, *fields.REFUSED, *codes], "serving.md") == []


async def test_the_record_and_the_metrics(bench):
    bench.pod.cache.stats = CacheStats(1, 1, {}, 0, {}, 1.0, 0, {})
    await bench.post(headers={"X-Request-Id": "mine", "X-Evidence-Revisions": "v1"})
    assert missing(bench.records[0], "explanations.md") == []
    names = [each.name + "_total" * (each.type == "counter") for each in bench.metrics.collect()]
    assert missing(names, "metrics.md") == []
