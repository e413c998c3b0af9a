"""From scrapes to `kvscope top`: each tenant's reuse, and its scope's occupancy against its budget.

Traffic is summed over the pods. A budget applies in each pool, so occupancy is that of the scope's fullest.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from kvscope.api.sharing_policy import is_share, magnitude
from kvscope.cli.output import Part, count, line, span, table
from kvscope.cli.top import tiers
from kvscope.cli.top.scraping import Scrape, Series, tokens_in, value_in
from kvscope.cli.top.tiers import TierUse
from kvscope.plan.access.sharing import Sharing

_BAR = 10
_FROM_TIERS = "tier_reused_tokens_total"
_QUEUED = "queued_seconds_total"
_KINDS = ("reason", "source", "cause", "seen", "part", "change", "by", "tier")
_FEWEST_OPENINGS, _MOST_REPEATS = 20, 0.05
MOST_FLAGS = 3
"""Under a table that must fit the screen."""


@dataclass(frozen=True)
class Occupancy:
    """In tokens."""

    held: int = 0
    guaranteed: int | None = None
    limit: int | None = None
    waiting_requests: int = 0
    """For its budget."""
    queued_requests: int = 0
    """For a full engine."""


@dataclass(frozen=True)
class TenantUsage:
    tenant: str
    scope: str | None
    requests: int
    prompt_tokens: int
    reused_tokens: int
    public_tokens: int
    recomputed_tokens: dict[str, int]
    """By reason."""
    queued_seconds: dict[str, float]
    """By cause."""
    occupancy: Occupancy | None
    prefix_breaks: dict[str, int]
    """Requests, by the part that had changed and how, such as `system start`."""
    opening_never_repeats: bool
    routed_requests: dict[str, int]
    """Those that came through the router, by `session`, by `opening` or `spilled`."""
    tiers: dict[str, TierUse]


@dataclass(frozen=True)
class Usage:
    name: str
    pods: int
    window_seconds: float | None
    """None when traffic is counted from the start of each pod."""
    pool_tokens: int
    public_tokens: int
    tenants: list[TenantUsage]
    unread_pods: dict[str, str]
    tiers: dict[str, TierUse]
    ranks: int = 1
    """In each pod or group. Each has a pool."""
    nodes: int = 1
    """Above 1, `pods` counts groups of so many."""


def usage_of(name: str, sharing: Sharing, now: Scrape, *, since: Scrape | None) -> Usage:
    traffic, pods = _traffic(now, since), len(now.pods)
    ranks = {name: _by_rank(pod) for name, pod in now.pods.items()}
    now = replace(now, pods={name + rank: pool for name in ranks for rank, pool in ranks[name].items()})
    pool = min((tokens_in(pod, "cache_blocks") for pod in now.pods.values()), default=0)
    scopes = {scope: _occupancy(scope, sharing, now, pool=pool) for scope in sharing.circles}
    pools = list(now.pods.values())
    in_tiers = tiers.of_tiers(pools, sum((counts[_FROM_TIERS] for counts in traffic.values()), Counter()))
    tenants = []
    for tenant in sharing.scope_of.keys() | traffic.keys():
        counts, scope = traffic[tenant], sharing.scope_of.get(tenant)
        reused = counts["reused_tokens_total"]
        recomputed, openings = counts["recomputed_tokens_total"], counts["openings_total"]
        never_repeats = openings["before"] <= _MOST_REPEATS * openings.total() and (
            openings.total() >= _FEWEST_OPENINGS and reused.total() < recomputed.total()
        )
        usage = TenantUsage(
            tenant=tenant,
            scope=scope,
            requests=counts["requests_total"].total(),
            prompt_tokens=reused.total() + recomputed.total(),
            reused_tokens=reused.total(),
            public_tokens=reused["public"],
            recomputed_tokens=dict(+recomputed),
            queued_seconds={cause: ms / 1000 for cause, ms in (+counts[_QUEUED]).items()},
            occupancy=scopes.get(scope or ""),
            prefix_breaks=dict(+counts["prefix_breaks_total"]),
            opening_never_repeats=never_repeats,
            routed_requests=dict(+counts["routed_requests_total"]),
            tiers=tiers.of_tenant(pools, in_tiers, scope or "", counts[_FROM_TIERS]),
        )
        tenants.append(usage)
    tenants.sort(key=lambda t: (-t.prompt_tokens, -(t.occupancy.held if t.occupancy else 0), t.tenant))
    public = max((tokens_in(pod, "public_blocks") for pod in now.pods.values()), default=0)
    window = round(now.time - since.time, 1) if since else None
    most_ranks = max(map(len, ranks.values()), default=1)
    return Usage(name, pods, window, pool, public, tenants, now.unread, in_tiers, most_ranks)


def _by_rank(pod: dict[Series, float]) -> dict[str, dict[Series, float]]:
    """Each rank's series, as if it were a pod with one pool."""
    pools: dict[str, dict[Series, float]] = defaultdict(dict)
    for (name, labels), value in pod.items():
        if rank := dict(labels).get("rank"):
            pools[f"/{rank}"][name, tuple(label for label in labels if label[0] != "rank")] = value
    return pools or {"": pod}


def _traffic(now: Scrape, since: Scrape | None) -> dict[str, dict[str, Counter[str]]]:
    """By tenant, counter, and the labels of `_KINDS`. Time is in milliseconds."""
    traffic: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for pod, values in now.pods.items():
        if since and pod in since.unread:
            continue  # Its whole life would be counted into the window.
        counters = {series: value for series, value in values.items() if "tenant" in dict(series[1])}
        before = since.pods.get(pod, {}) if since else {}
        restarted = any(counters.get(s, 0) < value for s, value in before.items() if "tenant" in dict(s[1]))
        for series, value in counters.items():
            labels = dict(series[1])
            increase = value if restarted else value - before.get(series, 0)
            kind = " ".join(labels[name] for name in _KINDS if name in labels)
            traffic[labels["tenant"]][series[0]][kind] += int(
                increase * (1000 if series[0] == _QUEUED else 1)
            )
    return traffic


def _occupancy(scope: str, sharing: Sharing, now: Scrape, *, pool: int) -> Occupancy:
    def held(pod: dict[Series, float]) -> int:
        return sum(tokens_in(pod, "scope_blocks", scope=scope, state=state) for state in ("running", "idle"))

    fullest = max(now.pods.values(), key=held, default={})
    budget = sharing.circles[scope].policy.spec.budget

    def bound(name: str) -> int | None:
        """What the pod enforces. It reports no budget for a scope that holds nothing."""
        declared = getattr(budget, name, None)
        if enforced := tokens_in(fullest, "scope_budget_blocks", scope=scope, bound=name):
            return enforced
        if declared is None:
            return None
        tokens = int(pool * magnitude(declared) / 100 if is_share(declared) else declared)
        return tokens - tokens % (value_in(fullest, "cache_block_size_tokens") or 1)

    waiting, queued = (
        sum(value_in(pod, f"scope_{how}_requests", scope=scope) for pod in now.pods.values())
        for how in ("waiting", "queued")
    )
    return Occupancy(held(fullest), bound("guaranteed"), bound("limit"), waiting, queued)


def draw(usage: Usage, *, most: int | None = None) -> list[Part]:
    title = line("CacheNamespace ", (usage.name, "bold"))
    unread = [line(("! ", "yellow"), f"{pod} is left out: {why}") for pod, why in usage.unread_pods.items()]
    if not usage.pods:
        return [line(title, "  has no pod to read"), *unread]
    period = "since the pods started"
    if usage.window_seconds is not None:
        period = f"in the last {span(usage.window_seconds)}"
    reuse = _share(sum(t.reused_tokens for t in usage.tenants), sum(t.prompt_tokens for t in usage.tenants))
    public = f" ({usage.public_tokens:,} public)" if usage.public_tokens else ""
    traffic = "no requests" if reuse == "-" else f"{reuse} reused"
    header: tuple[str, ...] = ("TENANT", "SCOPE", "REQUESTS", "REUSED", "MOSTLY MISSED", "QUEUED")
    header += ("HELD", "GUARANTEED", "LIMIT", "FULL")
    # With tiers, a tenant has a row in two tables.
    shown = usage.tenants[: max((most - 3) // 2, 1) if most and usage.tiers else most]
    rows = [_row(tenant, usage.pool_tokens) for tenant in shown]
    pools = count(usage.pods, "pod" if usage.nodes == 1 else "group")
    pools += f" with {usage.ranks} ranks" if usage.ranks > 1 else ""
    rest = len(usage.tenants) - len(rows)
    return [
        line(title, f"  {pools} of {usage.pool_tokens:,} tokens{public}  {traffic} {period}"),
        *unread,
        *_routing(usage),
        *table(header, rows, right=("REQUESTS", "REUSED", "HELD", "GUARANTEED", "LIMIT")),
        *([(f"and {count(rest, 'quieter tenant')}; --once lists all", "dim")] if rest else []),
        *tiers.draw(usage.tiers, {tenant.tenant: tenant.tiers for tenant in shown}),
        *[_flag(each) for each in usage.tenants if each.opening_never_repeats][: most and MOST_FLAGS],
    ]


def _routing(usage: Usage) -> list[Part]:
    routed = sum((Counter(tenant.routed_requests) for tenant in usage.tenants), Counter[str]())
    if not routed:
        return []
    requests = sum(tenant.requests for tenant in usage.tenants)
    ways = {"by session": routed["session"], "by opening": routed["opening"], "spilled": routed["spilled"]}
    ways["went past it"] = requests - routed.total()
    shares = ", ".join(f"{_share(number, requests)} {way}" for way, number in ways.items() if number > 0)
    return [line(("Router  ", "dim"), shares)]


def _flag(usage: TenantUsage) -> Part:
    breaks = usage.prefix_breaks
    part, _, change = max(breaks, key=breaks.__getitem__, default="").partition(" ")
    cause = f"mostly {part}, change={change}" if part else "look for a time or an id at the start"
    return line(("! ", "yellow"), f"{usage.tenant}'s opening never repeats: {cause}; see kvscope explain")


def _share(part: int, whole: int) -> str:
    return f"{part * 100 // whole}%" if whole else "-"


def _row(usage: TenantUsage, pool: int) -> list[Part]:
    missed = {reason: n for reason, n in usage.recomputed_tokens.items() if reason != "complete"}
    held = usage.occupancy or Occupancy()
    scope = "own" if usage.scope == f"tenant/{usage.tenant}" else usage.scope or "-"
    return [
        usage.tenant,
        scope,
        f"{usage.requests:,}",
        _share(usage.reused_tokens, usage.prompt_tokens),
        max(missed, key=missed.__getitem__, default="-"),
        _queued(usage),
        *("-" if tokens is None else f"{tokens:,}" for tokens in (held.held, held.guaranteed, held.limit)),
        _bar(held, pool),
    ]


def _queued(usage: TenantUsage) -> str:
    """The mean wait of a request, and its main cause."""
    seconds = usage.queued_seconds
    mean = sum(seconds.values()) / max(usage.requests, 1)
    return f"{mean:.2f}s {max(seconds, key=seconds.__getitem__)}" if mean >= 0.005 else "-"


def _bar(occupancy: Occupancy, pool: int) -> Part:
    """Against the limit, or against the pool where there is none."""
    room = max(min(occupancy.limit or pool, pool), 1)
    filled = min(-(-occupancy.held * _BAR // room), _BAR)
    requests = occupancy.waiting_requests + occupancy.queued_requests
    waiting = f", {requests} waiting" if requests else ""
    bar = ("█" * filled, "yellow" if filled == _BAR else "green")
    return line(bar, ("░" * (_BAR - filled), "dim"), f" {_share(occupancy.held, room)}", (waiting, "red"))
