"""The check of a tier, against a model of a server that has one fault at a time."""

import random
from collections import Counter

import pytest

from kvscope.cli.verify import tiers
from kvscope.cli.verify.credentials import Callers, Credential
from kvscope.cli.verify.replica import Completion
from kvscope.cli.verify.session import Session

A, B, C = (Credential(name, name) for name in "abc")


class Server:
    """Its device is sound. The faults are the tier's."""

    def __init__(
        self, *, closed=(), lag=0, leaks=False, error=1e-6, room=99, sees_header=True, tiers=("disk",)
    ):
        self.closed, self.lag, self.leaks, self.error, self.room = closed, lag, leaks, error, room
        self.sees_header, self.tiers = sees_header, tiers
        self.device, self.tier, self.tries = set(), set(), Counter()

    def choose_model(self, caller):
        return None

    def refuses_tier(self, caller, tier):
        return self.sees_header and tier not in self.tiers

    def ask(self, caller, prompt, *, salt=None, logprobs=False, tier=""):
        key = None if self.leaks else caller, prompt
        self.tries[prompt] += bool(tier)
        if tier and self.sees_header:
            hit = key in self.tier and self.tries[prompt] > self.lag and caller not in self.closed
        else:
            hit = (caller, prompt) in self.device
        self.device.add((caller, prompt))
        if caller not in self.closed and len(self.tier) < self.room:
            self.tier.add(key)
        state = random.Random(prompt).random() + (self.error if hit and tier else 0)
        return Completion(0.1, len(prompt), (len(prompt) - 1) * hit, False, {"1": -state, "2": -3.0})


@pytest.mark.parametrize(
    ("faults", "callers", "may_be_closed", "verdict", "words"),
    [
        ({}, (A, B), False, "pass", "6 prompts returned for their owners alone"),
        ({"lag": 2}, (A, B), False, "pass", "6 prompts"),
        ({"leaks": True}, (A, B), True, "fail", "b reused"),
        ({"error": 0.2}, (A, B), False, "fail", "differ by 2.0e-01"),
        ({"error": 0.2, "closed": [B]}, (A, B), True, "fail", "differ by 2.0e-01"),
        ({"room": 0}, (A, B), False, "fail", "no prompt of a, b returned from disk"),
        ({"room": 2}, (A, B), True, "fail", "only some prompts of a"),
        ({"sees_header": False}, (A, B), False, "inconclusive", "ignores Cache-Control"),
        ({"tiers": ["memory"]}, (A, B), True, "fail", "has no disk tier"),
        ({"closed": [B]}, (A, B), False, "fail", "no prompt of b"),
        ({"closed": [A, B]}, (A, B), True, "inconclusive", "retention.maxTier"),
        ({"closed": [B], "leaks": True}, (A, B), True, "inconclusive", "no prompt of b"),
        ({"closed": [A]}, (A, B, C), True, "pass", "none of a did"),
    ],
)
def test_each_fault_of_a_tier_is_told_apart(monkeypatch, faults, callers, may_be_closed, verdict, words):
    monkeypatch.setattr(tiers.time, "sleep", lambda seconds: None)
    session = Session(Server(**faults), A, prompt_tokens=64)
    found = tiers.tier(
        session,
        "disk",
        callers=Callers(callers),
        may_be_closed=may_be_closed,
        dtype="float32",
        tolerance=1e-3,
    )
    assert (found.check, found.verdict) == ("disk-tier", verdict)
    assert words in found.summary
