"""Sets the plan for the live namespace beside the plan for the files."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kvscope.api.cache_namespace import CacheNamespace
from kvscope.cli.cluster.connection import Cluster
from kvscope.cli.diff import scopes
from kvscope.cli.diff.answers import UNKNOWN_IMAGE, Answers, defaults_in_use
from kvscope.cli.diff.baselines import Earlier, Live
from kvscope.cli.diff.forecast import Prediction, forecast
from kvscope.cli.diff.overlay import Baseline, overlay
from kvscope.cli.diff.report import NEW_CONTENT, CacheDiff, Cold, NamespaceDiff, NewSharing, RollDiff, Unknown
from kvscope.cli.errors import CliError
from kvscope.cli.files.validation import Declared
from kvscope.controllers.kube import Kube
from kvscope.plan.access.credentials import Proofs
from kvscope.plan.content.prefixes import read_prefixes
from kvscope.plan.core.verdicts import listing
from kvscope.plan.core.world import World
from kvscope.plan.rollout.router import objects as router
from kvscope.plan.serving import Serving
from kvscope_runtime.contract.bundle import Adapter, Bundle
from kvscope_runtime.contract.encoding import short
from kvscope_runtime.contract.identity import DATA_PARALLEL_SIZE


async def with_cluster(
    cluster: Cluster, objects: Sequence[Declared], *, prune: bool, offline: bool, timeout: float
) -> list[NamespaceDiff]:
    cluster.kube.may_write = lambda: False
    kube = None if offline else cluster.kube
    return [
        await _namespace(Live(replace(cluster, namespace=name)), own, prune=prune, kube=kube, timeout=timeout)
        for name, own in _by_namespace(objects, cluster.namespace).items()
    ]


async def with_files(
    earlier: Sequence[Declared], objects: Sequence[Declared], *, namespace: str, prune: bool
) -> list[NamespaceDiff]:
    old, new = _by_namespace(earlier, namespace), _by_namespace(objects, namespace)
    diffs = []
    for name in sorted(new.keys() | (old.keys() if prune else set())):
        diff = await _namespace(Earlier(name, old.get(name, ())), new.get(name, ()), prune=prune)
        # Files hold no history and no content: no version's number, what a pin returns to, or a digest.
        if unchecked := [problem for problem in diff.problems if "spec.baseDigest;" in problem]:
            diff.problems = [problem for problem in diff.problems if problem not in unchecked]
            diff.unknown.append(Unknown("an Adapter's baseDigest cannot be checked here", ("problem",)))
        diff.problems = [problem for problem in diff.problems if "spec.rollout.pinnedVersion:" not in problem]
        for cache in diff.cache_namespaces:
            cache.roll = cache.roll and replace(cache.roll, version=None)
            if len(set(cache.pinned_version)) > 1:
                message = f"the pin of {cache.name} changes, and only the cluster knows what that would roll"
                diff.unknown.append(Unknown(message, NEW_CONTENT))
        diffs.append(diff)
    return diffs


def _by_namespace(objects: Sequence[Declared], default: str) -> dict[str, list[Declared]]:
    grouped = defaultdict(list)
    for declared in objects:
        grouped[declared.namespace or default].append(declared)
    if len({(each.kind, each.name) for each in grouped.get(default, ())}) < len(grouped.get(default, ())):
        raise CliError(f"an object is given both with and without the namespace {default}; keep one")
    return dict(sorted(grouped.items()))


async def _namespace(
    baseline: Baseline,
    objects: Sequence[Declared],
    *,
    prune: bool,
    kube: Kube | None = None,
    timeout: float = 0,
) -> NamespaceDiff:
    worlds = await overlay(baseline, objects, prune=prune)
    worlds.before.defaults = worlds.after.defaults = defaults_in_use(worlds.before)
    answers = Answers(kube, worlds, timeout=timeout)
    before = await forecast(worlds.before, answers.recall)
    after = await forecast(worlds.after, answers.find)
    known = set(before.problems())
    names = sorted(worlds.before.caches.keys() | worlds.after.caches.keys())
    return NamespaceDiff(
        name=worlds.before.namespace,
        changes=worlds.changes,
        cache_namespaces=[_cache(name, before, after, worlds.unknown) for name in names],
        credentials=list(_credentials(before.first.directory.tenants, after.first.directory.tenants)),
        problems=[problem for problem in after.problems() if problem not in known],
        unknown=list(dict.fromkeys(worlds.unknown)),
        not_in_files=worlds.not_in_files,
    )


def _cache(name: str, before: Prediction, after: Prediction, unknown: list[Unknown]) -> CacheDiff:
    old, new = before.final.servings.get(name), after.final.servings.get(name)
    was, will = (sorted(serving.sharing.scope_of) if serving else [] for serving in (old, new))
    result = CacheDiff(
        name=name,
        action="update" if old and new else "create" if new else "delete",
        replicas=(old.cache.spec.replicas if old else 0, new.cache.spec.replicas if new else 0),
        pinned_version=(
            old.cache.spec.rollout.pinned_version if old else None,
            new.cache.spec.rollout.pinned_version if new else None,
        ),
        nodes=(old.cache.spec.engine.nodes if old else 1, new.cache.spec.engine.nodes if new else 1),
        admitted=sorted(set(will) - set(was)),
        refused=sorted(set(was) - set(will)),
    )
    if new is None:
        return result
    result.new_sharing += scopes.new_sharing(old, new)
    result.new_sharing += _new_prefixes(old, new, was=before.final.world, will=after.final.world)
    result.roll = _roll(before.first.servings.get(name), after.first.servings[name], unknown)
    if old is None:
        return result
    staying = sorted(set(was) & set(will))
    result.cold = scopes.gone_cold(old, new, after.final.world)
    if (roll := result.roll) and roll.pods_restarted and staying:
        cause = "the new version starts empty" if roll.new_version else "restarted pods start empty"
        warm = set() if roll.new_version else scopes.kept_on_disk(old, new)
        # A scope is retired at once, so it is worth its own line only if the roll is held or spares some.
        if not (roll.needs_approval or warm):
            result.cold = []
        if emptied := [tenant for tenant in staying if tenant not in warm]:
            result.cold.append(Cold(emptied, f"{cause}, once approved" if roll.needs_approval else cause))
        if warm:
            result.other.append("restarted pods find again what is on the disk tier's claim")
    result.other += scopes.budget_changes(old, new)
    result.other += _routing(old.cache, new.cache)
    if (old_bundle := _bundle(old)) and (new_bundle := _bundle(new)):
        _adapters(result, old_bundle, new_bundle, staying, manual=new.cache.spec.rollout.approval == "Manual")
        result.other += _settings(old, new, old_bundle, new_bundle)
    return result


def _roll(old: Serving | None, new: Serving, unknown: list[Unknown]) -> RollDiff | None:
    roll, current = new.roll, new.fleet.history.current
    if roll is None:
        return None
    # A roll that is due anyway is not the files' doing, unless they approve it.
    if old and old.roll and old.roll.digest == roll.digest and not (old.pending and not new.pending):
        return None
    if current and roll.engine_image == UNKNOWN_IMAGE:
        message = f"the operator's default engine image is not known; it is taken as new to {new.cache.name}"
        unknown.append(Unknown(message))
    new_version = current is None or current.version.digest != roll.version.digest
    # Going back to a record whose pods still run keeps those pods.
    returns = new_version and any(record.digest == roll.digest for record in new.fleet.history.records)
    pods = [pod for pod in new.fleet.all_pods if not pod.child.terminating]
    kept = sum(returns and pod.identity == short(roll.version.digest) for pod in pods)
    return RollDiff(roll.version.number, new_version, roll.cause, len(pods) - kept, new.pending is not None)


def _bundle(serving: Serving) -> Bundle | None:
    version = serving.version
    return serving.issue.bundles[short(version.digest)].bundle if version else None


def _new_prefixes(old: Serving | None, new: Serving, *, was: World, will: World) -> Iterator[NewSharing]:
    """Whatever a prefix holds is no longer private, so an edited one counts as new."""
    before = read_prefixes(old.cache, was)[0] if old else []
    for prefix in read_prefixes(new.cache, will)[0]:
        if prefix not in before:
            yield NewSharing("PublicPrefix", prefix.name, [[name] for name in sorted(new.sharing.scope_of)])


def _adapters(result: CacheDiff, old: Bundle, new: Bundle, staying: list[str], *, manual: bool) -> None:
    def callers(adapter: Adapter) -> set[str]:
        return set(staying) & set(staying if adapter.tenants is None else adapter.tenants)

    before, after = ({adapter.name: adapter for adapter in bundle.adapters} for bundle in (old, new))
    result.other += [f"Adapter {name} is no longer served" for name in before if name not in after]
    for name, adapter in after.items():
        was, revision = before.get(name), adapter.revisions[0].revision
        if was is None:
            result.other.append(f"Adapter {name} is loaded, at {revision}")
            continue
        if was.active != adapter.active:
            approval = ", once approved" if manual else ""
            result.other.append(f"Adapter {name} moves to {revision} with no restart{approval}")
            if losing := sorted(callers(was) & callers(adapter)):
                result.cold.append(Cold(losing, "it has a new revision", adapter=name))
        if opened := sorted(callers(adapter) - callers(was)):
            result.other.append(f"Adapter {name} opens to {listing(opened)}")
        if closed := sorted(callers(was) - callers(adapter)):
            result.other.append(f"Adapter {name} closes to {listing(closed)}")
        result.other += _dropped_names(was.served_names, adapter.served_names)


def _settings(old: Serving, new: Serving, before: Bundle, after: Bundle) -> Iterator[str]:
    yield from _dropped_names(before.served_names, after.served_names)
    was, will = (each.version.identity.get(DATA_PARALLEL_SIZE, "1") for each in (before, after))
    if was != will:
        yield f"each replica's ranks go from {was} to {will}; each has a pool, and budgets apply in each"
    kept = {prefix.name for prefix in after.public_prefixes}
    yield from (f"the prefix {p.name} is private again" for p in before.public_prefixes if p.name not in kept)
    if old.cache.spec.gateways != new.cache.spec.gateways or before.gateways != after.gateways:
        yield "the gateways' credentials, or the tenants that they may speak for, change"


def _routing(old: CacheNamespace, new: CacheNamespace) -> Iterator[str]:
    was, will = old.spec.replicas, new.spec.replicas
    if old.spec.routing.is_on != new.spec.routing.is_on:
        kept = "are kept on one pod" if new.spec.routing.is_on else "are no longer kept on one pod"
        yield f"the router is turned {'on' if new.spec.routing.is_on else 'off'}: conversations {kept}"
    elif new.spec.routing.is_on:
        if router.asked(old) != router.asked(new):
            yield "the router's pods are replaced, one at a time"
        if was != will and min(was, will):
            moved = abs(will - was) / max(was, will)
            yield f"about {moved:.0%} of conversations move to another pod, and miss once"


def _dropped_names(old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    return (f"the model name {name} is no longer served" for name in old if name not in new)


def _credentials(before: Mapping[str, Proofs], after: Mapping[str, Proofs]) -> Iterator[str]:
    """Whoever gains a credential of a Tenant can reuse its state."""
    for tenant in sorted(before.keys() & after.keys()):
        old, new = ({who: key for key, who in proofs[tenant].keys.items()} for proofs in (before, after))
        changes = {
            "gains the key": sorted(new.keys() - old.keys()),
            "loses the key": sorted(old.keys() - new.keys()),
            "replaces the key": sorted(who for who in old.keys() & new.keys() if old[who] != new[who]),
            "gains tokens of": _token_rules(after[tenant], without=before[tenant]),
            "loses tokens of": _token_rules(before[tenant], without=after[tenant]),
        }
        yield from (f"Tenant {tenant} {verb} {listing(which)}" for verb, which in changes.items() if which)


def _token_rules(proofs: Proofs, *, without: Proofs) -> list[str]:
    return [rule.claims.get("sub", rule.issuer) for rule in proofs.tokens if rule not in without.tokens]
