"""What the checks of one server share: prompts of the right length, and a way to get one cached."""

from dataclasses import dataclass

from kvscope.cli.verify.credentials import Credential
from kvscope.cli.verify.prompts import new_words, prompt_of
from kvscope.cli.verify.replica import Completion, Replica

MAX_SENDS = 24
_SAMPLE_WORDS = 40
_STREAK_WHEN_SPREAD = 4


@dataclass(frozen=True)
class Warmed:
    first: Completion
    last: Completion

    @property
    def is_hit(self) -> bool:
        return bool(self.last.cached)


class Session:
    def __init__(self, replica: Replica, caller: Credential, *, prompt_tokens: int) -> None:
        self.replica = replica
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
        return Warmed(answers[0], (hits or answers)[-1])
