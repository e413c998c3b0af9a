"""Reads a pod's records as a trace, from the fingerprints that `cache.fingerprintTokens` puts into them."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from kvscope.cli.errors import CliError
from kvscope.cli.files.logs import record_in
from kvscope.cli.output import count
from kvscope.cli.simulate.trace import Numbering, Prompt
from kvscope_runtime.contract.bundle import ScopeKind
from kvscope_runtime.contract.fingerprints import CHARACTERS

_Count = Annotated[int, Field(ge=0, le=1 << 32)]
_BUSY = 0.95
"""The share of requests that arrive while no more than `Recorded.running` tokens run."""


class _Fingerprints(BaseModel):
    tokens: Annotated[int, Field(ge=1, le=1 << 24)]
    blocks: str


class _Record(BaseModel):
    event: Literal["kvscope.request", "kvscope.held"]
    time: AwareDatetime
    pod: str
    rank: int | None = None
    namespace: str
    cache_namespace: str
    request_id: str = ""
    engine_request_id: str = ""
    tenant: str = ""
    scope: str = ""
    scope_kind: ScopeKind = "Tenant"
    policy: str = ""
    prompt_tokens: _Count = 0
    matched_tokens: _Count = 0
    public_tokens: _Count = 0
    output_tokens: _Count = 0
    duration_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    queued_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    pool_tokens: _Count = 0
    fingerprint_tokens: Annotated[int, Field(ge=16)] = 16
    fingerprints: list[_Fingerprints] = []

    @property
    def pool(self) -> str:
        return f"{self.pod}/{self.rank or 0}"


@dataclass
class Scope:
    policy: str
    kind: ScopeKind
    tenants: set[str] = field(default_factory=set)
    running: int = 0
    """The most tokens that its requests held in one pool at once."""


@dataclass(frozen=True)
class Recorded:
    """What records say beyond a trace. Sizes are in tokens, and a prompt's `tenant` names its scope."""

    prompts: list[Prompt]
    block_size: int
    namespace: str
    cache: str
    scopes: dict[str, Scope]
    pool: int
    """The size of a pod's cache, at the end."""
    reused: float
    """The share of `prompts` that the pods did reuse."""
    public: int
    """The longest hit on a public prefix. Those blocks are cut from `prompts`."""
    running: int
    """What other requests usually hold at most, in the pool at which one arrives."""
    notes: list[str]


def read_records(lines: Iterable[str], *, cache: str | None) -> Recorded:
    """`cache` is NAME or NAMESPACE/NAME."""
    notes: list[str] = []
    records = sorted(_usable(lines, cache, notes), key=lambda record: record.time)
    if len(names := sorted({f"{each.namespace}/{each.cache_namespace}" for each in records})) > 1:
        raise CliError(f"the records are of {', '.join(names[:8])}; choose one with --cache")
    last, total = records[-1], len(records)
    size, numbering = last.fingerprint_tokens, Numbering()
    records = [record for record in records if record.fingerprint_tokens == size]
    if len(records) < total:
        notes.append(f"left out {count(total - len(records), 'record')} with an earlier fingerprintTokens")
    prompts: list[Prompt] = []
    scopes: dict[str, Scope] = {}
    for record in records:
        at = (record.time - records[0].time).total_seconds()
        for chain in record.fingerprints:
            public = min(record.public_tokens // len(record.fingerprints), chain.tokens - 1) // size
            blocks = numbering.chain(_ids(chain, size, unique=len(prompts))[public:])
            prompts.append(Prompt(chain.tokens - public * size, blocks, record.scope, at, pool=record.pool))
        scope = scopes.setdefault(record.scope, Scope(record.policy, record.scope_kind))
        scope.policy, scope.kind = record.policy, record.scope_kind
        scope.tenants.add(record.tenant)
    sent = sum(prompt.tokens for prompt in prompts)
    computed = sum(record.prompt_tokens - record.matched_tokens for record in records)
    return Recorded(
        prompts,
        block_size=size,
        namespace=last.namespace,
        cache=last.cache_namespace,
        scopes=scopes,
        pool=last.pool_tokens,
        reused=max(1 - computed / sent, 0),
        public=max(record.public_tokens // len(record.fingerprints) for record in records),
        running=_running(records, scopes),
        notes=notes,
    )


def _usable(lines: Iterable[str], cache: str | None, notes: list[str]) -> Iterator[_Record]:
    """Overlapping copies of a log count once."""
    seen: set[object] = set()
    damaged = bare = 0
    for text in filter(None, map(record_in, lines)):
        try:
            record = _Record.model_validate_json(text)
        except ValidationError:
            damaged += 1
            continue
        names = (None, record.cache_namespace, f"{record.namespace}/{record.cache_namespace}")
        key = (record.namespace, record.pod, record.time, record.engine_request_id or record.request_id)
        if cache not in names or not record.prompt_tokens or key in seen:
            continue
        if record.fingerprints:
            seen.add(key)
            yield record
        else:
            bare += 1
    if bare and not seen:
        raise CliError(
            "no record has fingerprints; set cache.fingerprintTokens in the CacheNamespace, "
            "and save the log again once it has served for a while"
        )
    if not seen:
        whose = f" of {cache}; check --cache" if cache else "; give the engine's log, a record a line"
        raise CliError(f"found no record of a request that ran{whose}")
    notes += [f"left out {count(damaged, 'damaged record')}"] if damaged else []
    notes += [f"left out {count(bare, 'record')} without fingerprints"] if bare else []


def _ids(chain: _Fingerprints, size: int, *, unique: int) -> list[object]:
    """A block without a fingerprint, as under no-store, takes room and is never asked for again."""
    starts = range(0, chain.tokens // size * CHARACTERS, CHARACTERS)
    return [chain.blocks[at : at + CHARACTERS] or unique for at in starts]


def _running(records: Sequence[_Record], scopes: dict[str, Scope]) -> int:
    """Also notes each scope's peak. Requests that share blocks count them twice, which errs high."""
    ends: defaultdict[str, list[tuple[float, int, str]]] = defaultdict(list)
    held: Counter[tuple[str, str | None]] = Counter()
    found = []
    for record in sorted(records, key=lambda each: each.time.timestamp() + each.queued_seconds):
        pool, start = record.pool, record.time.timestamp()
        while ends[pool] and ends[pool][0][0] <= start + record.queued_seconds:
            _, tokens, name = heapq.heappop(ends[pool])
            held.subtract({(pool, name): tokens, (pool, None): tokens})
        found.append(held[pool, None])
        tokens = record.prompt_tokens - record.public_tokens + record.output_tokens
        heapq.heappush(ends[pool], (start + record.duration_seconds, tokens, record.scope))
        held.update({(pool, record.scope): tokens, (pool, None): tokens})
        scope = scopes[record.scope]
        scope.running = max(scope.running, held[pool, record.scope])
    return sorted(found)[int(_BUSY * len(found))]
