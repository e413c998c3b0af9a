"""Holds what a bundle asks for against what Ready pods say that they can do."""

from collections.abc import Iterable, Iterator, Sequence

from kvscope.plan.core.fleet import ServingPod
from kvscope.plan.core.verdicts import Caution, Verdict, listing, stalled


def runtime_too_old(needed: Iterable[str], pods: Sequence[ServingPod], *, image: str) -> Verdict | None:
    """`image` is the runtime that this operator would give to new pods."""
    for feature in needed:
        if old := [pod.child.name for pod in pods if pod.report and feature not in pod.report.features]:
            message = (
                f"the runtime of pod {listing(old)} is older than the feature {feature}, and ignores it; "
                f"to roll the pods, set spec.runtime.image of the CacheNamespace to {image}"
            )
            return stalled("RuntimeTooOld", message)
    return None


def features_off(pods: Sequence[ServingPod], needed: Iterable[str] | None = None) -> Caution | None:
    """Of the features that are needed; of all by default."""
    wanted = None if needed is None else set(needed)
    for report in (pod.report for pod in pods if pod.report):
        off = {name: why for name, why in report.disabled.items() if wanted is None or name in wanted}
        if off:
            message = "; ".join(f"{feature} is off: {why}" for feature, why in sorted(off.items()))
            reason = "HookMissing" if report.missing_hooks else "UnsupportedCacheLayout"
            return Caution("FeaturesDisabled", reason, message)
    return None


def engine_cautions(pods: Sequence[ServingPod]) -> Iterator[Caution]:
    if off := features_off(pods):
        yield off
    for report in (pod.report for pod in pods if pod.report):
        if report.unreviewed:
            yield Caution("EngineUnreviewed", "NewerThanRuntime", report.unreviewed)
