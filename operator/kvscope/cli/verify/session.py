"""What the checks of one server share: prompts of the right length, and a way to get one cached."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from kvscope.cli.verify.credentials import Credential
from kvscope.cli.verify.prompts import new_words, prompt_of
from kvscope.cli.verify.replica import Completion, Replica

MAX_SENDS = 24
_SAMPLE_WORDS = 40
_STREAK_WHEN_SPREAD = 4
_TRIES_PER_POOL = 8
"""So many sessions for each pool overlook one about once in 3,000 prompts."""


@dataclass(frozen=True)
class Warmed:
    first: Completion
    last: Completion
    elsewhere: tuple["Warmed", ...] = ()
    """The same prompt in each of the server's other pools."""

    @property
    def pools(self) -> tuple["Warmed", ...]:
        return (self, *self.elsewhere)

    @property
    def is_hit(self) -> bool:
        return all(pool.last.cached for pool in self.pools)


class Session:
    def __init__(self, replica: Replica, caller: Credential, *, prompt_tokens: int, pools: int = 1) -> None:
        """`pools` is how many caches the server spreads conversations over."""
        self.replica = replica
        self.pools = pools
        limit = replica.choose_model(caller)
        wanted = min(prompt_tokens, int(limit * 0.8)) if limit else prompt_tokens
        sample = replica.ask(caller, prompt_of(new_words(_SAMPLE_WORDS)))
        self._words = wanted * _SAMPLE_WORDS // max(sample.prompt_tokens, 1)
        self._streak = 1
        self._never_hit: set[Credential] = set()

    def prompts(self, count: int) -> list[str]:
        words = new_words(self._words)
        return [prompt_of(words) for _ in range(count)]

    def warm(
        self, caller: Credential, prompt: str, *, salt: str | None = None, logprobs: bool = False
    ) -> Warmed:
        """Sends a prompt until it hits; where requests are spread over replicas, until most have it."""
        answers = [self.replica.ask(caller, prompt, salt=salt, logprobs=logprobs)]
        while len(answers) < (2 if caller in self._never_hit else MAX_SENDS):
            answers.append(self.replica.ask(caller, prompt, salt=salt, logprobs=logprobs))
            if answers[-1].bypassed:
                break
            if answers[-1].cached and not answers[1].cached:
                self._streak = _STREAK_WHEN_SPREAD
            if all(answer.cached for answer in answers[-self._streak :]):
                break
        hits = [answer for answer in answers[1:] if answer.cached]
        if not hits:
            self._never_hit.add(caller)
        elsewhere = tuple(self._spread(caller, prompt, salt=salt, logprobs=logprobs)) if hits else ()
        return Warmed(answers[0], (hits or answers)[-1], elsewhere)

    def _spread(
        self, caller: Credential, prompt: str, *, salt: str | None, logprobs: bool
    ) -> Iterator[Warmed]:
        """Caches it in every other pool, so that another caller meets it wherever that one is placed.

        No client can choose a pool. But each new session gets one at random, and misses if it is a new one.
        """
        ask = partial(self.replica.ask, caller, prompt, salt=salt, logprobs=logprobs)
        for _ in range(self.pools - 1):
            for _ in range(_TRIES_PER_POOL * self.pools):
                if not (first := ask(session=(name := secrets.token_hex(8)))).cached:
                    yield Warmed(first, ask(session=name))
                    break
            else:
                return  # The rest share a tier with those that have it, or are not there.
