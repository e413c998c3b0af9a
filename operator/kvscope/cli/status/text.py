"""Draws `kvscope status`: what is wrong, and then a tree for each CacheNamespace."""

from collections import defaultdict

from rich.text import Text

from kvscope.cli.cluster.standing import Standing, State
from kvscope.cli.output import Branch, Part, abridged, age, count, line, paragraphs, terms
from kvscope.cli.status.report import CacheView, PodView, PolicyView, Report, SourceView, TierView
from kvscope.plan.core.verdicts import listing

MARKS: dict[State, tuple[str, str]] = {
    "ready": ("✓ ", "green"),
    "waiting": ("… ", "cyan"),
    "warning": ("! ", "yellow"),
    "stalled": ("✗ ", "bold red"),
}
SHARING = {
    "Group": "one shared cache",
    "Tenant": "a cache for each tenant",
    "Principal": "a cache for each key or subject",
    "None": "no reuse",
}
_NAMES = 8


def draw(report: Report, *, namespaces: bool) -> list[Part]:
    trees = (_tree(cache, namespaces=namespaces).lines() for cache in report.cache_namespaces)
    return paragraphs([_problems(report.problems, namespaces), *trees, _unused(report.unused, namespaces)])


def _name(namespace: str, name: str, qualified: bool) -> str:
    return f"{namespace}/{name}" if qualified else name


def _problems(findings: list[Standing], namespaces: bool) -> list[Text]:
    """One slow pod keeps every Tenant waiting, which is one finding and not thousands."""
    alike = defaultdict(list)
    for f in findings:
        alike[f.state, f.kind, f.reason, f.message].append(_name(f.namespace, f.name, namespaces))
    lines = []
    for (state, kind, reason, message), who in alike.items():
        lines.append(line(MARKS[state], (f"{kind} {listing(who)}", "bold"), f": {reason}"))
        lines.append(line("  ", abridged(message) if reason == "AwaitingApproval" else message))
    return lines


def _unused(findings: list[Standing], namespaces: bool) -> list[Text]:
    by_kind = defaultdict(list)
    for finding in findings:
        by_kind[finding.kind].append(_name(finding.namespace, finding.name, namespaces))
    kinds = [Branch(line(f"{kind} {listing(who, most=_NAMES)}")) for kind, who in by_kind.items()]
    return Branch(line(("Not used by any CacheNamespace", "bold")), kinds).lines() if kinds else []


def _row(state: State, kind: str, name: str, *facts: str | None) -> Text:
    return line(MARKS[state], f"{kind} ", (name, "bold"), *(f"  {fact}" for fact in facts if fact))


def _tree(cache: CacheView, *, namespaces: bool) -> Branch:
    ready = sum(pod.phase in ("Ready", "Fenced") for pod in cache.pods)
    unit = f"groups of {cache.nodes} pods" if cache.nodes > 1 else "pods"
    each = "a rank" if cache.ranks > 1 else "each"
    label = _row(
        cache.state,
        "CacheNamespace",
        _name(cache.namespace, cache.name, namespaces),
        f"{ready}/{cache.replicas} {unit} Ready",
        f"{cache.ranks} ranks in each" if cache.ranks > 1 else None,
        f"{cache.capacity_tokens:,} tokens of cache {each}" if cache.capacity_tokens else None,
        cache.endpoint,
    )
    model = Branch(_source(cache.model), [Branch(_source(adapter)) for adapter in cache.adapters])
    if cache.draft:
        model.children.insert(0, Branch(line(_source(cache.draft), ("  drafts for it", "dim"))))
    policies = [_policy(policy) for policy in cache.policies]
    nobody = Branch(line(MARKS["warning"], "No SharingPolicy names it, so every caller is refused"))
    tiers = [_tier(tier, each) for tier in cache.tiers]
    return Branch(
        label, [model, *tiers, *(policies or [nobody]), *_pin(cache), *_router(cache), *_versions(cache)]
    )


def _tier(tier: TierView, each: str) -> Branch:
    if tier.tokens is None:
        return Branch(_row("waiting", "Tier", tier.name, "is not on every Ready pod"))
    where = each if tier.name == "memory" else "on each pod's scratch volume"
    where = f"on the claim {tier.claim_name}" if tier.claim_name else where
    return Branch(_row("ready", "Tier", tier.name, f"{tier.tokens:,} tokens {where}"))


def _pin(cache: CacheView) -> list[Branch]:
    if cache.pinned_version is None:
        return []
    undo = f"kvscope rollback {cache.name} --undo -n {cache.namespace}"
    title = (f"Pinned to version {cache.pinned_version}", "bold")
    return [Branch(line(MARKS["warning"], title, f"  the Model and engine are not followed until: {undo}"))]


def _router(cache: CacheView) -> list[Branch]:
    if (router := cache.router) is None:
        return []
    state: State = "ready" if router.in_service else "waiting"
    does = "keeps each conversation on one pod" if router.in_service else "is not in the Service"
    return [Branch(line(MARKS[state], ("Router", "bold"), f"  {does}"), [_pod(pod) for pod in router.pods])]


def _source(source: SourceView) -> Text:
    if source.uri is None:
        return _row(source.state, source.kind, source.name, "does not exist")
    pinned = f"→ {abridged(source.revision)}" if source.revision else "not resolved"
    loaded = None if source.loaded_pods is None else f"on {count(source.loaded_pods, 'pod')}"
    return _row(source.state, source.kind, source.name, f"{abridged(source.uri)} {pinned}", loaded)


def _policy(policy: PolicyView) -> Branch:
    stated = terms(policy.budget | policy.retention)
    stated += [f"rotates every {policy.rotate_every}"] if policy.rotate_every else []
    by_kind: dict[str, list[str]] = defaultdict(list)
    for scope in policy.scopes:
        by_kind[scope.kind] += scope.tenants
    scopes = [line((f"{SHARING[kind]}: ", "dim"), listing(who, most=_NAMES)) for kind, who in by_kind.items()]
    label = _row(policy.state, "SharingPolicy", policy.name, f"scope {policy.scope}", ", ".join(stated))
    return Branch(label, [Branch(text) for text in scopes or [line(("governs no tenant", "dim"))]])


def _versions(cache: CacheView) -> list[Branch]:
    numbers = {pod.version for pod in cache.pods} | ({cache.version} - {None})
    branches = []
    for number in sorted(numbers, key=lambda number: (number != cache.version, -(number or 0))):
        about = f"{cache.model_revision}  {cache.identity}" if number == cache.version else "being replaced"
        label = line("Version ", (str(number or "?"), "bold"), f"  {abridged(about)}")
        branches.append(Branch(label, [_pod(pod) for pod in cache.pods if pod.version == number]))
    return branches


def _pod(pod: PodView, kind: str = "Pod") -> Branch:
    phase = "out of the Service until it confirms the policy" if pod.phase == "Fenced" else pod.phase
    restarts = count(pod.restarts, "restart") if pod.restarts else None
    label = _row(pod.state, kind, pod.name, phase, f"{age(pod.created)} old", restarts)
    return Branch(label, [_pod(worker, "Worker pod") for worker in pod.workers])
