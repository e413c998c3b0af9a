"""Plans one CacheNamespace.

A plan takes one step from what is stored: a record, then its bundle, then the store, then the pods. No write
depends on another in the same plan, so one that fails, or a crash between two, holds up no revocation.
"""

from dataclasses import dataclass, field

from kvscope.api import names
from kvscope.api.base import seconds
from kvscope.api.cache_namespace import CacheNamespace
from kvscope.api.cache_namespace_status import Pending
from kvscope.plan.access.credentials import Directory
from kvscope.plan.access.sharing import Sharing
from kvscope.plan.bundles import Issue, issue_bundles
from kvscope.plan.content import adapters
from kvscope.plan.content.drafts import Drafts, draft_bundles, held_drafts
from kvscope.plan.core.fleet import Fleet, ServingPod
from kvscope.plan.core.stored import RollRecord, Version
from kvscope.plan.core.verdicts import Blocked, Caution, Verdict, listing
from kvscope.plan.core.world import World
from kvscope.plan.core.writes import (
    Adopt,
    Apply,
    Delete,
    Event,
    Expectation,
    SetServing,
    Write,
    apply_if_changed,
)
from kvscope.plan.rollout import groups, workload
from kvscope.plan.rollout.pods import selector
from kvscope.plan.rollout.router import switching
from kvscope.plan.rollout.versions import (
    approval_digest,
    draft_pin,
    is_approved,
    source_claims,
    wanted_record,
)
from kvscope_runtime.contract.encoding import short


@dataclass
class Serving:
    cache: CacheNamespace
    fleet: Fleet
    versions: dict[str, Version]
    """The live ones, by short identity."""
    sharing: Sharing
    lineup: adapters.Lineup
    cautions: list[Caution]
    issue: Issue
    roll: RollRecord | None
    """What the spec asks for, when that is not the current record."""
    blocked: Verdict | None
    """Why the spec cannot be rolled to."""
    pending: Pending | None
    policy_writes: list[Write] = field(default_factory=list)
    """Those that may carry a revocation, and go first."""
    writes: list[Write] = field(default_factory=list)
    expectations: dict[str, Expectation] = field(default_factory=dict)
    """By pod uid."""

    @property
    def version(self) -> Version | None:
        current = self.fleet.history.current
        return self.versions.get(short(current.version.digest)) if current else None

    def has_confirmed(self, pod: ServingPod) -> bool:
        bundles = self.issue.bundles.get(pod.identity)
        return bundles is not None and pod.report is not None and pod.report.serial == bundles.bundle.serial

    @property
    def confirmed(self) -> bool:
        return not self.issue.unwritten and all(map(self.has_confirmed, self.fleet.ready_pods))

    @property
    def unheard(self) -> bool:
        """A Ready pod has not been called yet, so nothing can be said of it either way."""
        return any(
            pod.contact is None and pod.child.uid in self.expectations for pod in self.fleet.ready_pods
        )


def plan_serving(
    cache: CacheNamespace, world: World, fleet: Fleet, directory: Directory, sharing: Sharing
) -> Serving:
    """Access is planned whatever becomes of the rest, which then stays as it is stored."""
    course, drafts = _Course(), None
    if cache.uid not in world.faults:
        with world.faults.contain(cache, "its next version"):
            course = _course(cache, world, fleet)
        with world.faults.contain(cache, "what its pods serve"):
            drafts = _drafts(cache, world, fleet, course)
    drafts = drafts or held_drafts(fleet, world)

    issue = issue_bundles(cache, world, fleet, drafts=drafts.bundles, directory=directory, sharing=sharing)
    serving = Serving(
        cache=cache,
        fleet=fleet,
        versions={identity: draft.ledger.version for identity, draft in drafts.bundles.items()},
        sharing=sharing,
        lineup=drafts.lineup,
        cautions=drafts.cautions,
        issue=issue,
        roll=course.roll,
        blocked=course.blocked,
        pending=course.pending,
    )
    serving.policy_writes = [
        *_bundle_writes(serving),
        *_fence_writes(serving),
        *switching.barring_writes(fleet),
    ]
    serving.expectations = _expectations(serving)
    if cache.metadata.deletion_timestamp:
        # Pods that are left still get policy, but nothing that is being collected is made again.
        serving.policy_writes = [w for w in serving.policy_writes if not isinstance(w, Apply) or w.existing]
    elif cache.uid not in world.faults:
        with world.faults.contain(cache, "its pods"):
            record = [_record_write(serving, course.roll)] if course.roll and course.approved else []
            adoptions: list[Write] = [Adopt(child, cache) for child in fleet.orphans]
            serving.writes = record + (adoptions or [*_workload_writes(serving, world), *_pruning(serving)])
            serving.writes += groups.group_writes(cache, world, fleet)
    return serving


@dataclass
class _Course:
    """Where the spec leads. By default nowhere, and nothing is approved."""

    wanted: RollRecord | None = None
    roll: RollRecord | None = None
    blocked: Verdict | None = None
    approved: bool = False
    pending: Pending | None = None


def _course(cache: CacheNamespace, world: World, fleet: Fleet) -> _Course:
    current = fleet.history.current
    try:
        wanted = wanted_record(cache, world, fleet.history, fleet.running)
    except Blocked as error:
        return _Course(current, blocked=error.verdict)
    return _Course(wanted, None if wanted is current else wanted)


def _drafts(cache: CacheNamespace, world: World, fleet: Fleet, course: _Course) -> Drafts:
    """Also settles the course's approval, which covers Adapters too."""
    versions = _live_versions(cache, world, fleet)
    lineup = adapters.line_up(cache, world, versions)
    wanted, roll = course.wanted, course.roll
    digest = approval_digest(wanted, lineup.asked_digests) if wanted else ""
    # The first record restarts nothing if no pod runs, or if they already run what it describes.
    first = fleet.history.current is None and (
        not fleet.running or (wanted is not None and wanted.digest == fleet.rollout)
    )
    course.approved = cache.uid not in world.faults and (first or is_approved(cache, digest))
    adapters.advance(lineup, fleet, versions, approved=course.approved)
    changes = [f"version {roll.version.number}: {roll.cause}"] if roll and not course.approved else []
    changes += lineup.held.values()
    course.pending = Pending(digest=digest, changes=tuple(changes)) if changes else None
    return draft_bundles(cache, world, fleet, versions, lineup)


def _live_versions(cache: CacheNamespace, world: World, fleet: Fleet) -> dict[str, Version]:
    """The current version and all that have pods, each with the latest known location of its content."""
    recorded = {short(record.version.digest): record.version for record in reversed(fleet.history.records)}
    current = fleet.history.current
    model = world.models.get(cache.spec.model_ref.name)
    fresh = model.status.resolved if model else None
    drafter = world.models.get(cache.spec.engine.draft_name or "")
    fresh_draft = drafter.status.resolved if drafter else None
    versions = {}
    for identity in sorted(fleet.running | ({short(current.version.digest)} if current else set())):
        stored = fleet.stored(identity)
        version = recorded.get(identity) or (stored.ledger.version if stored else None)
        if version is None:
            continue
        known = [(stored.ledger.version.model_name, stored.ledger.version.model)] if stored else []
        known += [(model.name, fresh)] if model and fresh else []
        for name, pin in known:
            if pin.parts == version.model.parts and source_claims(pin) <= set(version.source_claims):
                version = version.model_copy(update={"model_name": name, "model": pin})
        for draft in filter(None, (stored.ledger.version.draft if stored else None, fresh_draft)):
            if (
                version.draft
                and draft.digest == version.draft.digest
                and draft.location.claim in (None, *version.source_claims)
            ):
                version = version.model_copy(update={"draft": draft_pin(draft)})
        versions[identity] = version
    return versions


def _bundle_writes(serving: Serving) -> list[Write]:
    cache, fleet = serving.cache, serving.fleet
    events = _bundle_events(serving) if serving.issue.unwritten else ()
    writes: list[Write] = []
    for identity, data in serving.issue.unwritten.items():
        existing = fleet.secrets.get(identity)
        writes.append(Apply(workload.bundle_secret(cache, identity, data, existing), existing, events))
        events = ()
    return writes


def _bundle_events(serving: Serving) -> tuple[Event, ...]:
    last = serving.fleet.newest
    if last is None:
        return ()
    events = []
    scopes = serving.issue.scopes
    if rotated := [
        n for n, old in last.bundle.scopes.items() if n in scopes and scopes[n].epoch != old.epoch
    ]:
        events.append(Event(serving.cache, "Rotated", f"new epoch for {listing(rotated)}"))
    for adapter in serving.lineup.adapters:
        old, new = last.ledger.adapters.get(adapter.uid), serving.lineup.states.get(adapter.uid)
        if old and old.active and new and new.active and old.active.pin.digest != new.active.pin.digest:
            message = (
                f"{serving.cache.name} serves {new.active.pin.revision} in place of {old.active.pin.revision}"
            )
            events.append(Event(adapter, "Switched", message))
    return tuple(events)


def _fence_writes(serving: Serving) -> list[Write]:
    cache = serving.cache
    writes: list[Write] = []
    for pod in serving.fleet.ready_pods:
        in_service = pod.child.label(names.SERVING) == "true"
        if serving.has_confirmed(pod) and not in_service:
            writes.append(SetServing(pod.child, True))
        elif in_service and _is_lagging(serving, pod):
            message = f"pod {pod.child.name} left the Service: it did not confirm the newest policy in time"
            writes.append(SetServing(pod.child, False, (Event(cache, "PodFenced", message, warning=True),)))
    return writes


def _is_lagging(serving: Serving, pod: ServingPod) -> bool:
    bundles = serving.issue.bundles.get(pod.identity)
    if bundles is None:
        # Neither a record nor a bundle is left of its version, so no policy can reach it.
        return True
    if serving.has_confirmed(pod) or not (pod.contact and pod.contact.overdue):
        return False
    # An operator that restarts behind a broken network must not empty the Service when nothing changed.
    return pod.report is not None or (serving.cache.status.enforced_serial or 0) < bundles.bundle.serial


def _expectations(serving: Serving) -> dict[str, Expectation]:
    return {
        pod.child.uid: Expectation(
            name=pod.child.name,
            ip=pod.child.status["podIP"],
            ready=pod.ready,
            serial=bundles.bundle.serial,
            token=bundles.bundle.control_token,
            timeout=seconds(serving.cache.spec.runtime.confirm_timeout),
        )
        for pod in serving.fleet.all_pods
        if pod.child.status.get("podIP") and (bundles := serving.issue.bundles.get(pod.identity))
    }


def _record_write(serving: Serving, record: RollRecord) -> Write:
    cache, history = serving.cache, serving.fleet.history
    restart = history.current is not None and history.current.version.number == record.version.number
    event = Event(
        cache, "Restarting" if restart else "NewVersion", f"version {record.version.number}: {record.cause}"
    )
    return Apply(workload.controller_revision(cache, record, sequence=history.sequence + 1), None, (event,))


def _workload_writes(serving: Serving, world: World) -> list[Write]:
    cache, fleet = serving.cache, serving.fleet
    current, deployed = fleet.history.current, fleet.deployed
    if current is None:
        return []
    writes: list[Write] = []
    job_name = None
    if current is not deployed and fleet.stored(short(current.version.digest)):
        filled = True
        if current.store_claim:
            manifest = workload.store_job(cache, current, sequence=fleet.history.sequence)
            job_name = manifest["metadata"]["name"]
            job = fleet.get("Job", job_name)
            writes += [] if job else [Apply(manifest, None)]
            filled = job is not None and job.condition("Complete").get("status") == "True"
        deployed = current if filled else deployed
    writes += [Delete(job) for job in fleet.all("Job") if job.name != job_name and not job.terminating]
    services = workload.services(cache, front=switching.front(cache, fleet))
    manifests = [*services, workload.disruption_budget(cache, cache.name, selector(cache))]
    for manifest in [workload.deployment(cache, deployed), *manifests] if deployed else manifests:
        existing = fleet.get(manifest["kind"], manifest["metadata"]["name"])
        writes += apply_if_changed(manifest, existing, applied=world.applied)
    return writes + switching.router_writes(cache, world, fleet)


def _pruning(serving: Serving) -> list[Write]:
    fleet, rollout = serving.fleet, serving.cache.spec.rollout
    writes: list[Write] = []
    # The last bundle to be written holds the epochs, so it stays until its successors are stored.
    if serving.versions and not serving.issue.unwritten:
        writes += [
            Delete(secret) for identity, secret in fleet.secrets.items() if identity not in serving.versions
        ]

    numbers = list(dict.fromkeys(record.version.number for record in fleet.history.records))
    kept = {*numbers[: rollout.history_limit], max(numbers, default=0), rollout.pinned_version}
    kept |= {serving.versions[identity].number for identity in fleet.running & serving.versions.keys()}
    # A leader's worker pods are made from its record.
    in_use, seen = [fleet.deployed, *(record for _, record in fleet.leaders())], set()
    for position, revision in enumerate(fleet.history.revisions):
        if (record := revision.record) is None:
            continue
        number = record.version.number
        # Restarts within a version count against the limit too; the newest of each stands for it.
        needed = number not in seen or position < rollout.history_limit
        if not (any(record is each for each in in_use) or (number in kept and needed)):
            writes.append(Delete(revision))
        seen.add(number)
    return writes
