"""Compares who shares with whom in two plans of one CacheNamespace."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from kvscope.api import names
from kvscope.cli.diff.report import Cold, NewSharing
from kvscope.cli.output import terms
from kvscope.plan.access.scopes import draw_scopes
from kvscope.plan.access.sharing import Circle
from kvscope.plan.core.verdicts import listing
from kvscope.plan.core.world import World
from kvscope.plan.serving import Serving

_KEPT_APART = ("Principal", "None")
_NEW = "new"


def new_sharing(old: Serving | None, new: Serving) -> Iterator[NewSharing]:
    scope_before = old.sharing.scope_of if old else {}
    joined = []
    for scope, circle in new.sharing.circles.items():
        parties = defaultdict(list)
        for member in circle.members:
            parties[scope_before.get(member.name, member.name)].append(member.name)
            was = (
                old.sharing.circles[scope_before[member.name]]
                if old and member.name in scope_before
                else None
            )
            if was and was.kind in _KEPT_APART and circle.kind not in _KEPT_APART:
                joined.append(member.name)
        if len(parties) > 1:
            yield NewSharing("Tenants", scope, sorted(parties.values(), key=len))
    if joined:
        yield NewSharing("Principals", "", [sorted(joined)])


def gone_cold(old: Serving, new: Serving, world: World) -> list[Cold]:
    """Those whose scope would get a new epoch, if `world` followed on `old`."""
    drawn = draw_scopes(new.cache, new.sharing, replace(world, draw=lambda: _NEW), previous=old.issue.scopes)
    by_cause = defaultdict(list)
    causes: dict[tuple[str, str], str] = {}
    for tenant, was, will in _staying(old, new):
        if was == will and drawn[will].epoch != _NEW:
            continue
        before, after = old.sharing.circles[was], new.sharing.circles[will]
        if before.kind != "None":
            if (was, will) not in causes:
                causes[was, will] = _cause(before, after)
            by_cause[causes[was, will]].append(tenant)
    return [Cold(tenants, cause) for cause, tenants in by_cause.items()]


def budget_changes(old: Serving, new: Serving) -> Iterator[str]:
    by_change = defaultdict(list)
    for tenant, was, will in _staying(old, new):
        before, after = old.sharing.circles[was].policy.spec, new.sharing.circles[will].policy.spec
        for part in ("budget", "retention"):
            if getattr(before, part) != getattr(after, part):
                by_change[part, getattr(before, part), getattr(after, part)].append(tenant)
    for (part, *both), tenants in by_change.items():
        first, second = (" and ".join(terms(each.dump() if each else {})) or "none" for each in both)
        yield f"the {part} of {listing(tenants)} goes from {first} to {second}"


def kept_on_disk(old: Serving, new: Serving) -> set[str]:
    """The Tenants whose state outlasts a restart within the version."""
    claim = old.cache.spec.cache.offload.claim_name
    if claim is None or claim != new.cache.spec.cache.offload.claim_name:
        return set()
    return {
        tenant
        for tenant, was, will in _staying(old, new)
        if old.sharing.circles[was].policy.spec.retention.max_tier == "Disk"
        and new.sharing.circles[will].policy.spec.retention.max_tier == "Disk"
    }


def _staying(old: Serving, new: Serving) -> Iterator[tuple[str, str, str]]:
    """Each Tenant that both admit, with its scope in each."""
    for tenant, scope in new.sharing.scope_of.items():
        if tenant in old.sharing.scope_of:
            yield tenant, old.sharing.scope_of[tenant], scope


def _cause(old: Circle, new: Circle) -> str:
    if old.kind != new.kind:
        return f"the scope changes from {old.kind} to {new.kind}"
    if new.kind == "Group" and old.policy.name != new.policy.name:
        return f"SharingPolicy {new.policy.name} takes over from {old.policy.name}"
    if [member.name for member in old.members] != [member.name for member in new.members]:
        return f"the members of {new.policy.name} change"
    if old.policy.spec.rotate_every != new.policy.spec.rotate_every:
        if old.policy.name != new.policy.name:
            return f"{new.policy.name} has another rotateEvery than {old.policy.name}"
        return f"rotateEvery of {new.policy.name} changes"
    if old.policy.name != new.policy.name:
        return f"a {names.ROTATE} annotation comes with the move to {new.policy.name}"
    return f"a {names.ROTATE} annotation changes"
