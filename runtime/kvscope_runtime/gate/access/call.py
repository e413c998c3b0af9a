"""One request on its way through the gate and the engine, and the context variable that carries it.

vLLM's serving code runs in the gate's context, in every task that it starts. So the hooks under it find the
call for each engine request, be it one of a batch, a beam or a turn that the server starts itself.
"""

import random
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvscope_runtime.contract.bundle import Scope
from kvscope_runtime.contract.engine import Outcome, QueueRefusal, Stamp
from kvscope_runtime.gate.access.auth import Caller
from kvscope_runtime.gate.access.errors import Refusal
from kvscope_runtime.gate.access.headers import RequestHeaders
from kvscope_runtime.gate.access.policy import Policy
from kvscope_runtime.gate.access.shares import Holding

# Ids must be unique, not secret, and asking the kernel for each would hand the interpreter to another thread.
_ids = random.Random()

OVERFLOWED = (
    422,
    "adapter_overflow",
    "The adapter's numbers went out of range (NaN or infinity) on this input, so there is no answer. "
    "Ask the adapter's owner to check its weights and lora_alpha.",
)


Change = Literal[
    "new",
    "start",
    "edited",
    "whitespace",
    "inserted",
    "removed",
    "order",
    "key-order",
    "strict",
    "system-message",
]


class Break(NamedTuple):
    """The first part of a request that differs from the one that is most like it."""

    part: str
    """Such as `system`, `tools` or `messages[3]`."""
    change: Change
    """`new` is no fault: a further turn, or another question."""
    also: tuple[str, ...] = ()
    request_id: str | None = None
    public_prefix: str | None = None
    """What it was compared with is one of these two."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class Call:
    """Filled in as the request passes each check, so that a refusal's record says how far it came."""

    path: str = ""
    started: float = field(default_factory=time.time)
    engine_id: str = field(default_factory=lambda: f"{_ids.getrandbits(128):032x}")
    """The id that vLLM sees. It keys state by request ids, so a client's own never reaches it."""
    client_id: str | None = None
    evidence: str | None = None
    routed: str | None = None
    headers: RequestHeaders | None = field(default=None, repr=False)

    policy: Policy | None = None
    caller: Caller | None = None
    holding: Holding | None = None
    scope: Scope | None = None
    model: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None
    stamp: Stamp | None = None
    rank: int | None = None
    """None where the engine has only one."""
    spilled: bool = False
    """Whether it left its conversation's rank, which its own scope had crowded."""

    ticket: object = None
    """The bridge's link to the scheduler, which lives as long as the call."""
    engine_requests: list[str] = field(default_factory=list)
    media_scoped: bool = False
    width: int = 1
    """How many engine requests it makes at once: its prompts, times its choices or beams."""
    per_prompt: int = 1
    """Engine requests per prompt. Only the first counts: `n` samples and beams hit each other."""
    outcomes: list[Outcome] = field(default_factory=list)
    outputs: list[Callable[[], int]] = field(default_factory=list, repr=False)
    """For each engine request, how many tokens it has generated so far."""
    on_first_outcome: "Callable[[Call, Outcome], None] | None" = field(default=None, repr=False)
    broke: Break | None = None
    opening_repeats: bool | None = None
    fingerprints: dict[str, dict[str, object]] = field(default_factory=dict, repr=False)
    """For each prompt, as in the record."""
    refusal: Refusal | None = None
    status: int | None = None

    @property
    def request_id(self) -> str:
        return self.client_id or self.engine_id

    @property
    def output_tokens(self) -> int | None:
        return sum(count() for count in self.outputs) if self.outputs else None

    def note(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        if outcome.refused:
            self.refusal = refusal_for(outcome.refused)
        elif observe := self.on_first_outcome:
            self.on_first_outcome = None
            observe(self, outcome)

    def note_overflow(self) -> None:
        self.refusal = self.refusal or Refusal(*OVERFLOWED)


def refusal_for(why: QueueRefusal) -> Refusal:
    remedy = "Send fewer requests at once."
    if why == "max-wait":
        cause = "The request waited longer than its cache budget's maxWait."
        return Refusal(429, "budget_exceeded", f"{cause} {remedy}")
    cause = "More requests would wait than the budget's maxQueued allows, counting each prompt and choice."
    return Refusal(429, "queue_full", f"{cause} {remedy}")


CURRENT: ContextVar[Call | None] = ContextVar("kvscope_call", default=None)
