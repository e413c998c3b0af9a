"""Turns a request's record into plain sentences: what happened, why, and what would help."""

from dataclasses import dataclass, field

from kvscope.cli.explain.breaks import cause_and_remedies
from kvscope.cli.explain.records import RequestRecord
from kvscope.cli.output import Part, abridged, count, line, paragraphs, section, span

_YOUNG_POD = 900.0

_NAME_THE_SESSION = (
    "If requests share a long text but not their first user message, give them one X-Session-ID."
)
_WAITS = {
    "limit": ("{scope} was at its limit", "limit", ""),
    "max-concurrent": ("{scope} had as many requests running as it may", "maxConcurrent", ""),
    "engine-full": ("the engine was full and scopes were taking turns", "weight", ", or add replicas"),
}
_REFUSALS = {
    "credential_missing": ("It carried no credential.", "Send a key or token as Authorization: Bearer."),
    "credential_invalid": (
        "Its key or token is no Tenant's.",
        "Check the credential. kvscope status names a Tenant whose Secret is missing or in conflict.",
    ),
    "credential_ambiguous": (
        "It carried two different credentials, or one that fits two Tenants.",
        "Send one credential, and give each Tenant token rules of its own.",
    ),
    "token_expired": ("Its token had expired.", "Have the caller renew its token before it expires."),
    "tenant_not_admitted": (
        "No SharingPolicy admits its Tenant to this CacheNamespace, or the Tenant is suspended.",
        "Add the Tenant to a SharingPolicy.",
    ),
    "gateway_header": (
        "The headers that name the Tenant were missing, or named one that the sender may not speak for.",
        "Check spec.gateways of the CacheNamespace, and the Tenant's externalIDs.",
    ),
    "model_not_found": (
        "It named a model that is not served, or an adapter that is closed to its Tenant.",
        "GET /v1/models with the same credential lists the names that it may use.",
    ),
    "budget_exceeded": (
        "Its scope was at its limit or maxConcurrent for longer than budget.maxWait.",
        "Raise budget.limit or budget.maxWait, or have the caller send fewer requests at once.",
    ),
    "queue_full": (
        "Its scope would have had more requests waiting than budget.maxQueued.",
        "Raise budget.maxQueued or budget.weight, or have the caller send fewer requests at once.",
    ),
    "policy_stale": (
        "The pod had not heard from the operator for longer than runtime.maxPolicyAge.",
        "Check that the operator runs, and can reach the pod's port 8001.",
    ),
    "field_refused": (
        "It had a field that cannot be kept apart between tenants.",
        "Leave out the field that the response names.",
    ),
    "route_refused": (
        "Its route cannot be kept apart between tenants.",
        "Use a route that kvscope serves, such as /v1/chat/completions.",
    ),
}


@dataclass
class Explanation:
    result: str
    """Hit, Partial hit, Miss, Bypassed, Refused or Not run."""
    summary: str
    why: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)


def explain(record: RequestRecord, *, replicas: int | None) -> Explanation:
    """`replicas` is how many pods the CacheNamespace has now, if that is known."""
    if record.reason is None:
        return _without_prompt(record)
    told = _outcome(record)
    if record.reason == "complete":
        _complete(record, told)
    elif record.reason in ("cold", "diverged") and record.change not in (None, "new"):
        cause, told.advice = cause_and_remedies(record)
        told.why.append(cause)
    elif record.reason in ("cold", "diverged"):
        _unseen(record, told, replicas)
    elif record.reason == "evicted":
        _evicted(record, told)
    else:
        _retired_or_bypassed(record, told)
    tiers = {"the memory tier": record.memory_tokens, "the disk tier": record.disk_tokens}
    if served := " and ".join(f"{tokens:,} from {tier}" for tier, tokens in tiers.items() if tokens):
        told.why.append(f"Of the reused tokens, {served} were copied back to the device.")
    if record.routed == "spilled" and record.reason != "complete":
        told.why.append("The router passed over its conversation's pod, which this caller had overloaded.")
        told.advice.append("Give each conversation a session name of its own, or send fewer of one at once.")
    if record.rank is not None and record.reason in ("cold", "diverged", "evicted"):
        _on_a_rank(record, told)
    # A pod of the first release records only the wait for the limit.
    if (waited := max(record.queued_seconds, record.budget_wait_seconds)) >= 0.01:
        cause, field_name, more = _WAITS.get(record.queued_for or "limit", _WAITS["engine-full"])
        told.why.append(f"It first waited {_time(waited)}, since {cause.format(scope=record.scope)}.")
        told.advice.append(f"To wait less, raise budget.{field_name} in SharingPolicy {record.policy}{more}.")
    return told


def _without_prompt(record: RequestRecord) -> Explanation:
    if record.refusal is None:
        why = "Its route computes nothing, vLLM rejected it, or the caller left before its first token."
        return Explanation(
            "Not run", f"it ended with status {record.status} and did not use the cache.", [why]
        )
    why, advice = _REFUSALS.get(record.refusal, ("The response's body says what was wrong with it.", ""))
    summary = f"kvscope answered {record.status} ({record.refusal})."
    return Explanation("Refused", summary, [why], [advice] if advice else [])


def _outcome(record: RequestRecord) -> Explanation:
    matched, prompt = record.matched_tokens, record.prompt_tokens
    if not matched:
        summary = f"all {prompt:,} prompt tokens were computed, in {_time(record.prefill_seconds)}."
        return Explanation("Bypassed" if record.reason == "bypassed" else "Miss", summary)
    public = f", {record.public_tokens:,} of them from a public prefix" if record.public_tokens else ""
    summary = (
        f"{matched:,} of {prompt:,} prompt tokens ({matched * 100 // max(prompt, 1)}%) were reused{public}. "
        f"The rest took {_time(record.prefill_seconds)}."
    )
    return Explanation("Hit" if record.reason == "complete" else "Partial hit", summary)


def _complete(record: RequestRecord, told: Explanation) -> None:
    blocks = f"whole blocks of {record.block_size} tokens" if record.block_size else "whole blocks"
    if record.matched_tokens:
        told.why.append(
            f"Nothing more could be reused: the cache keeps {blocks}, and a prompt's last token "
            "is always computed."
        )
    else:
        told.why.append(f"The prompt is too short to be reused: the cache keeps {blocks}.")


def _unseen(record: RequestRecord, told: Explanation, replicas: int | None) -> None:
    if record.reason == "diverged":
        blocks = record.diverged_at_block
        start = blocks * record.block_size if blocks and record.block_size else record.matched_tokens
        told.why.append(
            f"Its first {start:,} tokens match an earlier prompt of {record.scope}. "
            "From the next block on it is new."
        )
        if start > record.matched_tokens:
            told.why.append(
                "This model can resume only at a checkpoint, and none was stored there. This request has "
                "stored one, so the next prompt that parts there will hit."
            )
        if record.change == "new":
            told.why.append(f"Nothing broke: a new turn or question begins at {record.changed}.")
        else:
            told.advice.append(
                "Nothing, if that is where a new turn or question begins. Otherwise look there for what "
                "varies, such as a time, an id or reordered tools, and move it to the end of the prompt."
            )
    else:
        pool = "pod" if record.rank is None else "rank"
        after = " after the public prefix" if record.public_tokens else ""
        told.why.append(f"This {pool} had seen no prompt of {record.scope} that begins like this one{after}.")
        told.why.append(_boundary(record))
        told.advice.append(
            "Nothing, if it was new. Otherwise keep the prompt's beginning and cache_salt the same."
        )
        if not record.public_tokens:
            told.advice.append(
                "If all tenants begin with one system prompt, declare it in spec.publicPrefixes."
            )
        if record.pod_age_seconds is not None and record.pod_age_seconds < _YOUNG_POD:
            told.why.append(
                f"The pod had started {span(record.pod_age_seconds)} before, with an empty cache."
            )
    if replicas and replicas > 1 and record.routed is None:
        told.why.append(f"Each of the {replicas} pods has its own cache; another may hold more of it.")
        told.advice.append(
            "To keep a conversation on one pod, set routing.affinity: Conversation, and call the Service."
        )
    elif replicas != 1 and record.routed in ("session", "opening"):
        by = "its session's name" if record.routed == "session" else "its opening"
        told.why.append(
            f"The router chose this pod by the caller and {by}. What was sent with another went to a pod of "
            "its own, and a conversation may move when pods come or go."
        )
        if record.routed == "opening":
            told.advice.append(_NAME_THE_SESSION)


def _on_a_rank(record: RequestRecord, told: Explanation) -> None:
    if record.spilled:
        told.why.append(
            f"It ran on rank {record.rank}, not on its conversation's own, which its scope had crowded."
        )
        told.advice.append("Give each conversation a session name of its own, so that they spread evenly.")
    elif record.reason != "evicted":
        told.why.append(f"Each rank has its own cache, and only what was sent to rank {record.rank} counts.")
        if _NAME_THE_SESSION not in told.advice:
            told.advice.append(_NAME_THE_SESSION)


def _boundary(record: RequestRecord) -> str:
    if record.scope_kind == "Principal":
        return "Under scope Principal, only what the same key or subject has sent counts."
    return f"What is sent outside the {'group' if record.scope_kind == 'Group' else 'tenant'} never counts."


def _evicted(record: RequestRecord, told: Explanation) -> None:
    lost = f"{record.scope} had {count(record.evicted_tokens, 'more token')} of it here, which were evicted"
    policy = f"in SharingPolicy {record.policy}"
    if record.eviction_cause == "limit":
        told.why.append(f"{lost} for its own newer prompts, at its limit.")
        told.advice.append(f"Raise budget.limit {policy}, or with tiers budget.offload.limit.")
    elif record.eviction_cause == "breach":
        told.why.append(f"{lost} despite its guarantee, because running requests needed the whole pool.")
        told.advice.append(
            "Give the busiest tenants a budget.limit, or raise cache.sizePerDevice or replicas."
        )
    else:
        told.why.append(f"{lost} when the pool was full.")
        told.advice.append(f"Raise budget.guaranteed {policy}, or the CacheNamespace's cache.sizePerDevice.")
        told.advice.append("For much more room, add or enlarge a tier in cache.offload.")


def _retired_or_bypassed(record: RequestRecord, told: Explanation) -> None:
    if record.reason == "rotated":
        told.why.append(
            f"This caller had sent it before, but the cache of {record.scope} has been retired since: "
            "by a rotate request, by rotateEvery, or because its members or its policy changed."
        )
        told.advice.append(
            f"The next such request will hit. If this is frequent, see SharingPolicy {record.policy}."
        )
    elif record.reason == "expired":
        told.why.append(f"{record.scope} had more of it here, which nobody had used for retention.maxIdle.")
        told.advice.append(f"Nothing, if that is the contract. It is set in SharingPolicy {record.policy}.")
    elif record.reason == "adapter-changed":
        told.why.append(
            f"This caller had sent it before, but Adapter {record.adapter} has since moved to "
            f"{abridged(record.adapter_revision or 'a new revision')}, for which that state would be wrong."
        )
        told.advice.append("The next such request will hit.")
    elif record.reason == "bypassed" and record.scope_kind == "None":
        told.why.append(f"SharingPolicy {record.policy} gives this Tenant scope None, which turns reuse off.")
        told.advice.append("Choose scope Principal or Tenant, if reuse is wanted.")
    elif record.reason == "bypassed":
        told.why.append("The caller sent Cache-Control: no-store, so nothing was reused or kept.")
        told.advice.append("Leave that header out, if reuse is wanted.")
    else:
        told.why.append(f"The pod gave the reason {record.reason}, which this release does not know.")


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def draw(record: RequestRecord, told: Explanation) -> list[Part]:
    style = {"Hit": "bold green", "Refused": "bold red"}.get(told.result, "bold yellow")
    sections = (("Why", told.why), ("What would help", told.advice))
    return paragraphs(
        [
            [line((f"{told.result}: ", style), told.summary)],
            *(section((title, "bold"), texts) for title, texts in sections),
            [line((f"{name:<10}", "dim"), value) for name, value in _facts(record).items() if value],
        ]
    )


def _facts(r: RequestRecord) -> dict[str, str | None]:
    def joined(*parts: object) -> str:
        return ", ".join(str(part) for part in parts if part)

    return {
        "Request": joined(r.request_id, r.route, f"status {r.status}", r.time),
        "Caller": joined(
            r.tenant and f"Tenant {r.tenant}",
            r.principal and f"principal {r.principal}",
            r.gateway and f"through {r.gateway}",
        ),
        "Scope": joined(r.scope, r.policy and f"by SharingPolicy {r.policy}"),
        "Pod": joined(
            r.pod,
            r.routed and ("spilled to by the router" if r.routed == "spilled" else f"routed by {r.routed}"),
            r.rank is not None and f"rank {r.rank}",
            f"version {r.version} of {r.cache_namespace}",
            abridged(r.model_revision),
        ),
        "Adapter": joined(r.adapter, abridged(r.adapter_revision or "")),
        "Evidence": joined(r.evidence_revisions),
    }
