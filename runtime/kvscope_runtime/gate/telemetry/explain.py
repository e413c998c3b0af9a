"""Says what the cache did for a call: to the caller in `Cache-Status`, to the platform team in a record."""

import time
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json

from kvscope_runtime.contract.engine import Outcome
from kvscope_runtime.gate.access import routes
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.state import PodState

EVENT = "kvscope.request"


def summary(call: Call) -> Outcome | None:
    """The sum over the call's prompts, with the reason of the first one that was not complete."""
    outcomes = [outcome for outcome in call.outcomes[:: call.per_prompt] if not outcome.refused]
    if len(outcomes) <= 1:
        return outcomes[0] if outcomes else None
    first = next((outcome for outcome in outcomes if outcome.reason != "complete"), outcomes[0])
    last = max(outcomes, key=lambda outcome: outcome.queued_seconds)
    return Outcome(
        prompt_tokens=sum(outcome.prompt_tokens for outcome in outcomes),
        matched_tokens=sum(outcome.matched_tokens for outcome in outcomes),
        public_tokens=sum(outcome.public_tokens for outcome in outcomes),
        reason=first.reason,
        diverged_at_block=first.diverged_at_block,
        eviction_cause=next((each.eviction_cause for each in outcomes if each.eviction_cause), None),
        evicted_tokens=sum(outcome.evicted_tokens for outcome in outcomes),
        # Prompts of one call wait and run side by side.
        prefill_seconds=max(outcome.prefill_seconds for outcome in outcomes),
        budget_wait_seconds=max(outcome.budget_wait_seconds for outcome in outcomes),
        queued_seconds=last.queued_seconds,
        queued_for=last.queued_for,
        memory_tokens=sum(outcome.memory_tokens for outcome in outcomes),
        disk_tokens=sum(outcome.disk_tokens for outcome in outcomes),
    )


def cache_status(outcome: Outcome | None) -> str:
    """An RFC 9211 value. A request that ran no prompt has no reason, and so no detail."""
    if outcome is None:
        return "kvscope; fwd=bypass"
    if outcome.reason == "bypassed":
        result = "fwd=bypass"
    elif not outcome.matched_tokens:
        result = "fwd=miss"
    else:
        result = "hit" if outcome.reason == "complete" else "fwd=partial"
    return f"kvscope; {result}; detail={outcome.reason}"


def record(call: Call, pod: PodState) -> dict[str, Any]:
    """Only names, counts and revisions: no salt, credential or prompt text. What does not apply is absent."""
    bundle = (call.policy or pod.enforced).bundle
    fields: dict[str, Any] = {
        "event": EVENT,
        "time": datetime.fromtimestamp(call.started, UTC).isoformat(timespec="milliseconds"),
        "request_id": call.request_id,
        "engine_request_id": call.engine_id if call.client_id else None,
        # An unknown path is the caller's own text, and may hold anything.
        "route": call.path if call.path in routes.ALLOWED else "other",
        "status": call.status,
        "refusal": call.refusal and call.refusal.code,
        "duration_seconds": round(time.time() - call.started, 4),
        "pod": pod.name,
        "routed": call.routed,
        "rank": call.rank,
        "spilled": call.spilled or None,
        "pod_age_seconds": round(time.monotonic() - pod.born, 1),
        "namespace": bundle.namespace,
        "cache_namespace": bundle.name,
        "version": bundle.version.number,
        "identity": pod.identity,
        "model": call.model,
        "model_revision": bundle.version.model_revision,
        "adapter": call.adapter,
        "adapter_revision": call.adapter_revision,
        "evidence_revisions": call.evidence,
        "output_tokens": call.output_tokens,
    }
    if caller := call.caller:
        fields.update(tenant=caller.tenant, principal=caller.principal, gateway=caller.gateway)
    if call.stamp and call.scope:
        fields.update(
            adapter_digest=call.stamp.adapter_revision or None,
            scope=call.stamp.scope,
            scope_kind=call.scope.kind,
            policy=call.scope.policy,
            epoch=call.scope.epoch,
        )
    if outcome := summary(call):
        fields.update(
            reason=outcome.reason,
            prompt_tokens=outcome.prompt_tokens,
            matched_tokens=outcome.matched_tokens,
            public_tokens=outcome.public_tokens,
            memory_tokens=outcome.memory_tokens,
            disk_tokens=outcome.disk_tokens,
            diverged_at_block=outcome.diverged_at_block,
            eviction_cause=outcome.eviction_cause,
            evicted_tokens=outcome.evicted_tokens,
            prefill_seconds=round(outcome.prefill_seconds, 4),
            budget_wait_seconds=round(outcome.budget_wait_seconds, 4),
            block_size=pod.cache.stats and pod.cache.stats.block_size,
        )
    if outcome and call.fingerprints and (stats := pod.cache.stats):
        fields.update(
            pool_tokens=stats.blocks * stats.block_size // (len(stats.ranks) or 1),
            fingerprint_tokens=bundle.fingerprint_tokens,
            fingerprints=[*call.fingerprints.values()],
        )
    if broke := call.broke:
        fields.update(
            changed=broke.part,
            change=broke.change,
            also_changed=broke.also or None,
            compared_with=broke.request_id,
            compared_with_prefix=broke.public_prefix,
        )
    if waited := outcome or next(iter(call.outcomes), None):
        fields.update(queued_seconds=round(waited.queued_seconds, 4), queued_for=waited.queued_for)
    return {name: value for name, value in fields.items() if value is not None}


def record_line(call: Call, pod: PodState) -> bytes:
    """In ASCII, so that no character of a caller's can pass for the end of a line."""
    return to_json(record(call, pod), ensure_ascii=True) + b"\n"


def span_attributes(call: Call, pod: PodState) -> dict[str, Any]:
    """The record as it stands when an engine request ends, less what a span says itself or cannot hold."""
    own = ("event", "time", "status", "duration_seconds", "fingerprints")
    return {f"kvscope.{name}": value for name, value in record(call, pod).items() if name not in own}
