"""The parts of Grafana's dashboard JSON that `dashboard` is built from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Json = dict[str, Any]

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLUMNS = 24


def graph(
    title: str,
    description: str,
    queries: Mapping[str, str],
    *,
    unit: str = "short",
    stacking: str = "none",
    colors: Mapping[str, str] | None = None,
) -> Json:
    """`queries` maps each legend to its PromQL."""
    custom = {"fillOpacity": 8 if stacking == "none" else 70, "stacking": {"mode": stacking}}
    overrides = [
        {
            "matcher": {"id": "byName", "options": name},
            "properties": [{"id": "color", "value": {"mode": "fixed", "fixedColor": color}}],
        }
        for name, color in (colors or {}).items()
    ]
    return _panel("timeseries", title, description, height=9) | {
        "targets": _targets(queries, range=True),
        "fieldConfig": {"defaults": {"unit": unit, "min": 0, "custom": custom}, "overrides": overrides},
        "options": {"tooltip": {"mode": "multi", "sort": "desc"}},
    }


def number(title: str, description: str, query: str, *, unit: str = "short", alarm: bool = False) -> Json:
    """With `alarm`, anything above zero is red."""
    steps = [{"color": "green", "value": None}, *([{"color": "red", "value": 1}] if alarm else [])]
    return _panel("stat", title, description, height=4) | {
        "targets": _targets({title: query}, instant=True),
        "fieldConfig": {"defaults": {"unit": unit, "thresholds": {"mode": "absolute", "steps": steps}}},
        "options": {"graphMode": "none"},
    }


def table(title: str, description: str, query: str) -> Json:
    """A row for each series, and a column for each label."""
    hidden = {"excludeByName": {"Time": True, "Value": True}}
    return _panel("table", title, description, height=9) | {
        "targets": _targets({title: query}, instant=True, format="table"),
        "transformations": [{"id": "organize", "options": hidden}],
    }


def heading(title: str) -> Json:
    return {"type": "row", "title": title, "collapsed": False, "panels": [], "gridPos": {"h": 1}}


def annotation(name: str, query: str, *, text: str, color: str) -> Json:
    return {
        "name": name,
        "datasource": _SOURCE,
        "enable": True,
        "iconColor": color,
        "expr": query,
        "step": "1m",
        "titleFormat": name,
        "textFormat": text,
    }


def variable(label: str, *, of: str) -> Json:
    """A choice among the values that the label has on these series."""
    return {
        "type": "query",
        "name": label,
        "datasource": _SOURCE,
        "query": f"label_values({of}, {label})",
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }


def lay_out(lines: Sequence[Sequence[Json]]) -> Iterator[Json]:
    """The panels of a line share its width."""
    top = count = 0
    for line in lines:
        width, height = _COLUMNS // len(line), line[0]["gridPos"]["h"]
        for index, panel in enumerate(line):
            count += 1
            yield panel | {"id": count, "gridPos": {"x": index * width, "y": top, "w": width, "h": height}}
        top += height


def _panel(kind: str, title: str, description: str, *, height: int) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": description,
        "datasource": _SOURCE,
        "gridPos": {"h": height},
    }


def _targets(queries: Mapping[str, str], **options: object) -> list[Json]:
    return [
        {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend, **options}
        for index, (legend, query) in enumerate(queries.items())
    ]
