"""Draws a diff for a terminal or a pull request. A list of those who would newly share is never cut short."""

from collections.abc import Iterator

from kvscope.cli.diff.report import CacheDiff, Change, NamespaceDiff, NewSharing, RollDiff
from kvscope.cli.output import Part, abridged, count, line, paragraphs, section
from kvscope.plan.core.verdicts import listing

_SIGNS = {"create": ("+ ", "green"), "update": ("~ ", "yellow"), "delete": ("- ", "red")}
_NAMES = 12


def draw(diff: NamespaceDiff) -> list[Part]:
    changed = f"{count(len(diff.changes), 'object')} would change" if diff.changes else "no changes"
    blocks = [[line(("Namespace " + diff.name, "bold"), f": {changed}"), *map(_change, diff.changes)]]
    blocks += [_cache(cache) for cache in diff.cache_namespaces if diff.changes or any(cache.pinned_version)]
    blocks += [
        section(("Credentials", "bold"), diff.credentials),
        section(("The operator would report", "bold red"), diff.problems),
        section(("Not known", "bold yellow"), [unknown.message for unknown in diff.unknown]),
    ]
    if diff.not_in_files:
        blocks.append(
            [line((f"Not in the files, and kept without --prune: {listing(diff.not_in_files)}", "dim"))]
        )
    return paragraphs(blocks)


def _change(change: Change) -> Part:
    fields = f"  {listing(change.fields, most=6)}" if change.fields else ""
    return line("  ", _SIGNS[change.action], f"{change.kind} {change.name}", (fields, "dim"))


def _cache(cache: CacheDiff) -> list[Part]:
    note = {"create": " (new)", "delete": " (deleted)"}.get(cache.action, "")
    title = line((f"CacheNamespace {cache.name}", "bold"), note)
    rows = [line("  ", (f"{label:<9}", style), abridged(text)) for label, style, text in _effects(cache)]
    return [title, *rows] if rows else [line(title, ": no restart, no cold cache, no new sharing")]


def _effects(cache: CacheDiff) -> Iterator[tuple[str, str, str]]:
    was, will = map(_pods, cache.replicas, cache.nodes)
    for sharing in cache.new_sharing:
        yield "Shares", "bold red", _sharing(sharing)
    if cache.roll and cache.action == "update":
        yield "Rolls", "bold yellow", _roll(cache.roll)
    if any(cache.pinned_version) and cache.action != "delete":
        yield "Pinned", "bold yellow", _pin(*cache.pinned_version)
    if was != will:
        yield "Pods", "yellow", f"{was} → {will}"
    for cold in cache.cold:
        under = f", under Adapter {cold.adapter} only" if cold.adapter else ""
        yield "Cold", "cyan", f"{listing(cold.tenants, most=_NAMES)}{under}: {cold.cause}"
    if cache.admitted:
        yield "Admits", "green", listing(cache.admitted, most=_NAMES)
    if cache.refused:
        yield "Refuses", "red", listing(cache.refused, most=_NAMES)
    yield from (("Also", "", text) for text in cache.other)


def _pods(replicas: int, nodes: int) -> str:
    return f"{count(replicas, 'group')} of {nodes}" if replicas and nodes > 1 else str(replicas)


def _pin(was: int | None, will: int | None) -> str:
    if will is None:
        return f"no longer to version {was}, so the Model and engine are followed again"
    return f"{'still ' if was == will else ''}to version {will}, so the Model and engine are not followed"


def _roll(roll: RollDiff) -> str:
    what = f"to version {roll.version}" if roll.new_version else f"within version {roll.version}"
    if roll.version is None:
        what = "to a new version" if roll.new_version else "within its version"
    approval = " once approved" if roll.needs_approval else ""
    return f"{what}, restarting {count(roll.pods_restarted, 'pod')}{approval}: {roll.cause}"


def _sharing(sharing: NewSharing) -> str:
    *others, largest = sharing.parties or [[]]
    if sharing.kind == "PublicPrefix":
        return f"the prefix {sharing.name} becomes public to every tenant"
    if sharing.kind == "Principals":
        return f"the keys and subjects within each of {', '.join(largest)}, with each other"
    newcomers = ", ".join(name for party in others for name in party)
    if len(largest) == 1 and len(others) > 1:
        return f"{newcomers} and {largest[0]} with each other, in {sharing.name}"
    mutual = "each other and " if len(others) > 1 else ""
    return f"{newcomers} with {mutual}{', '.join(largest)}, in {sharing.name}"
