"""Says which part of a request ended its reuse, by comparing it with the closest that its caller sent before.

A part that differs need not be a cause, since a template may ignore it. So each difference is held against
where the engine's match really ended. The gate does not know where a part's tokens lie, and estimates that
from the parts' sizes.
"""

from collections.abc import Iterator
from itertools import zip_longest

from kvscope_runtime.contract.bundle import Bundle, PublicPrefix
from kvscope_runtime.contract.engine import Outcome
from kvscope_runtime.gate.access.call import Break, Call, Change
from kvscope_runtime.gate.prompts import past
from kvscope_runtime.gate.prompts.openings import openings
from kvscope_runtime.gate.prompts.outline import SETTINGS, Outline, Sketch, sketch
from kvscope_runtime.gate.prompts.past import OwnPast, Past, Seen
from kvscope_runtime.gate.prompts.rewrites import Rewrites
from kvscope_runtime.gate.state import PodState

_GENERATION_PROMPT = 16
"""Tokens at a prompt's end that its next turn need not repeat."""
_OF_TOOLS: tuple[Change, ...] = ("edited", "order", "strict", "key-order")

_Difference = tuple[str, Change]


class Breaks:
    def __init__(self, pod: PodState) -> None:
        self.past = Past()
        self._pod = pod
        self._declared: tuple[PublicPrefix, ...] = ()
        self._public: dict[int, list[tuple[str, Outline]]] = {}

    def observe(self, now: Sketch, call: Call, outcome: Outcome) -> None:
        """For a call's first outcome, by which time its prompt is cached."""
        stamp, caller, bundle = call.stamp, call.caller, self._pod.enforced.bundle
        if not (stamp and caller and call.scope) or outcome.reason == "bypassed":
            return
        if (scope := bundle.scopes.get(stamp.scope)) is None or scope.epoch != call.scope.epoch:
            return
        # Narrower than a Group or a Tenant: a hit shows only a whole prefix to be shared, and this any part.
        own = self.past.of(stamp.scope, scope.epoch, hash((stamp.salt, caller.tenant, caller.principal)))
        call.opening_repeats = own.get(past.opening(now.outline)) is not None
        if outcome.reason in ("cold", "diverged"):
            stats = self._pod.cache.stats
            call.broke = self._find(_Comparison(now, outcome, own, stats.block_size if stats else 1), bundle)
        self.past.add(own, Seen(now.outline, outcome.prompt_tokens, call.request_id, own.keys(now)))

    def forget_retired(self) -> None:
        self.past.keep_only({(name, each.epoch) for name, each in self._pod.enforced.bundle.scopes.items()})

    def _find(self, compared: "_Comparison", bundle: Bundle) -> Break | None:
        own, now = compared.own, compared.now
        seen = own.conversation(now)
        found = compared.with_conversation(seen) if seen else None
        if found and found.change != "new":
            return found
        same_head = own.get(now.head)
        if same_head is None and (other_head := self._other_head(compared, bundle)):
            return other_head
        if seen is None and (alike := own.resembling(compared.sketch.first_sample)):
            return Break(compared.sketch.name(0), "start", request_id=alike.request_id)
        if seen is None and same_head and (now.system or now.tools):
            return Break(compared.sketch.name(0), "new", request_id=same_head.request_id)
        return found

    def _other_head(self, compared: "_Comparison", bundle: Bundle) -> Break | None:
        public, links = self._public_heads(bundle), past.links(compared.now)
        if compared.now.head in public:
            return None
        if alike := next(filter(None, map(public.get, links)), None):
            name, differences = min(((n, compared.of_head(was)) for n, was in alike), key=lambda e: len(e[1]))
            if differences := compared.costly(differences, messages=0):
                return _first(differences, public_prefix=name)
        own = compared.own
        seen = next(filter(None, map(own.get, links)), None) or own.resembling(compared.sketch.system_sample)
        if seen and (differences := compared.costly(compared.of_head(seen.outline), messages=0)):
            return _first(differences, request_id=seen.request_id)
        return None

    def _public_heads(self, bundle: Bundle) -> dict[int, list[tuple[str, Outline]]]:
        if bundle.public_prefixes is not self._declared:
            self._declared, self._public = bundle.public_prefixes, {}
            rewrites = Rewrites(bundle.version.identity)
            for prefix in self._declared:
                for opening in openings(prefix, rewrites):
                    if drawn := sketch("/v1/chat/completions", opening):
                        for key in (drawn.outline.head, *past.links(drawn.outline)):
                            self._public.setdefault(key, []).append((prefix.name, drawn.outline))
        return self._public


class _Comparison:
    __slots__ = ("_block", "_reached", "_tokens", "now", "own", "sketch")

    def __init__(self, now: Sketch, outcome: Outcome, own: OwnPast, block: int) -> None:
        self.sketch, self.now, self.own = now, now.outline, own
        self._tokens, self._block = outcome.prompt_tokens, block
        self._reached = max(outcome.matched_tokens, (outcome.diverged_at_block or 0) * block)

    def with_conversation(self, seen: Seen) -> Break | None:
        now, was = self.now.messages, seen.outline.messages
        at = next(
            (n for n, (a, b) in enumerate(zip(now, was, strict=False)) if a != b), min(len(now), len(was))
        )
        change = self._of_message(seen.outline, at)
        if self._reached + self._block <= seen.tokens - _GENERATION_PROMPT:
            if differences := self.costly(self.of_head(seen.outline), messages=at, related=True):
                return _first(differences, request_id=seen.request_id)
            reminder = max(self.now.last_reminder, at if seen.outline.last_reminder >= at else -1)
            if at <= reminder < len(now) and self._ends_at_head(before=at):
                return Break(self.sketch.name(reminder), "system-message", request_id=seen.request_id)
        elif change != "new":
            return None
        return Break(self.sketch.name(at), change, request_id=seen.request_id) if change else None

    def of_head(self, was: Outline) -> list[_Difference]:
        return list(self._differences(was)) if was.head != self.now.head else []

    def costly(
        self, differences: list[_Difference], *, messages: int, related: bool = False
    ) -> list[_Difference]:
        """Those that explain a match which ends before the head and so many messages do."""
        if not differences or self._falls_short(messages):
            return differences
        # Every template prints the system prompt.
        return [(part, how) for part, how in differences if part == "system" and (related or how == "start")]

    def _differences(self, was: Outline) -> Iterator[_Difference]:
        now = self.now
        if now.system != was.system:
            yield "system", self._of_system(was)
        if now.tools != was.tools:
            pairs = zip(_OF_TOOLS, now.tools or (), was.tools or (), strict=False)
            yield "tools", next((change for change, new, old in pairs if new != old), "edited")
        for name, new, old in zip_longest(SETTINGS, now.settings, was.settings, fillvalue=0):
            if new != old:
                yield str(name), "edited"

    def _of_system(self, was: Outline) -> Change:
        new, old = self.now.system, was.system
        if not (new and old):
            return "inserted" if new else "removed"
        if new.trimmed == old.trimmed:
            return "whitespace"
        if new.start != old.start and (new.end == old.end or self.own.resembling(self.sketch.system_sample)):
            return "start"
        return "edited"

    def _of_message(self, outline: Outline, at: int) -> Change | None:
        now, was = self.now.messages, outline.messages
        if at == len(now):
            return None
        if at == len(was):
            return "new"
        if now[at] in was[at + 1 :]:
            return "removed"
        if was[at] in now[at + 1 :]:
            return "inserted"
        if at == 0 and self.now.start != outline.start and self.own.resembling(self.sketch.first_sample):
            return "start"
        # Another last question, or another conversation about the same document.
        return "new" if at == len(now) - 1 and (at == 0 or at == len(was) - 1) else "edited"

    def _place(self, messages: int) -> float:
        """About how many tokens the head and so many messages take."""
        sizes = self.sketch.sizes
        return self._tokens * sum(sizes[: messages + 1]) / max(sum(sizes), 1)

    def _doubt(self, place: float) -> float:
        return self._block + min(place, self._tokens - place) / 4

    def _falls_short(self, messages: int) -> bool:
        return self._reached < (place := self._place(messages)) - self._doubt(place)

    def _ends_at_head(self, *, before: int) -> bool:
        return self._falls_short(before) and self._reached <= (place := self._place(0)) + self._doubt(place)


def _first(
    differences: list[_Difference], *, request_id: str | None = None, public_prefix: str | None = None
) -> Break:
    (part, change), *others = differences
    return Break(part, change, tuple(name for name, _ in others), request_id, public_prefix)
