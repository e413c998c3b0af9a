"""The checks against a model of a server, which can have one fault at a time and needs no clock."""

import itertools
import random
import secrets

import pytest

from kvscope.cli.verify import checks
from kvscope.cli.verify.auc import auc
from kvscope.cli.verify.credentials import Callers, Credential
from kvscope.cli.verify.replica import Completion
from kvscope.cli.verify.session import Session

A, B, C = (Credential(name, name) for name in "abc")


class Server:
    def __init__(self, *, scope=lambda caller, salt: (caller, salt), route=None, **faults):
        self.scope, self.faults = scope, faults
        self.route = route or itertools.repeat(0)
        self.cache, self.sent = set(), 0

    def choose_model(self, caller):
        return None

    def ask(self, caller, prompt, *, salt=None, logprobs=False, session=""):
        rank = random.Random(f"{caller}{session or prompt}").randrange(self.faults.get("ranks", 1))
        scope = shared if rank == self.faults.get("leaky_rank") else self.scope
        key = (next(self.route), rank), scope(caller, salt), prompt
        hit = key in self.cache and not self.faults.get("never_hits")
        self.cache.add(key)
        self.sent += 1
        drift = self.sent * 1e-4 + (self.sent % 2) * 0.01
        saved = self.faults.get("saved", 0.1) if hit else 0
        state = random.Random(prompt).random() * self.faults.get("sensitivity", 1)
        state += self.faults.get("state_error", 1e-6) if hit else 0
        state += 0.2 if hit and rank == self.faults.get("wrong_rank") else 0
        lies = self.faults.get("hides_from") == caller and (key[0], "shown", prompt) in self.cache
        if caller != self.faults.get("hides_from"):
            self.cache.add((key[0], "shown", prompt))
        return Completion(
            seconds=0.2 + drift - saved + random.gauss(0, 0.01),
            prompt_tokens=len(prompt),
            cached=None if self.faults.get("no_counts") else len(prompt) - 1 if hit and not lies else 0,
            bypassed=self.faults.get("bypassed", False),
            logprobs={"1": -state, "2": -3.0},
        )


class Crowded(Server):
    """A miss evicts the prompt before it, with this chance."""

    def ask(self, caller, prompt, **options):
        before = set(self.cache)
        answer = super().ask(caller, prompt, **options)
        if not answer.cached and random.random() < self.faults["evicts"]:
            self.cache -= before
        return answer


def shared(caller, salt):
    return salt


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(checks, "random", random.Random(0))
    state = random.getstate()
    random.seed(0)
    yield
    random.setstate(state)


def not_passed(server, callers=None, pools=1):
    callers = callers or Callers((A, B))
    session = Session(server, A, prompt_tokens=64, pools=pools)
    findings = [
        checks.own_scope(session, callers),
        checks.cross_scope(session, callers),
        checks.logprobs(session, A, dtype="float32", tolerance=1e-3),
        checks.timing(session, callers, trials=40, confidence=0.999, on_trial=lambda: None),
    ]
    return {finding.check: finding.verdict for finding in findings if finding.verdict != "pass"}


BLIND = dict.fromkeys(("own-scope", "cross-scope", "logprobs"), "inconclusive")
LEAK = {"cross-scope": "fail", "timing": "fail"}


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({}, {}),
        ({"scope": shared}, LEAK),
        ({"scope": lambda caller, salt: salt or caller}, {"cross-scope": "fail"}),
        ({"scope": shared, "no_counts": True}, BLIND | {"timing": "fail"}),
        ({"state_error": 0.2}, {"logprobs": "fail"}),
        ({"state_error": float("nan")}, {"logprobs": "fail"}),
        ({"sensitivity": 0}, {"logprobs": "inconclusive"}),
        ({"saved": 0}, {"timing": "inconclusive"}),
        ({"never_hits": True}, BLIND | {"own-scope": "fail", "timing": "inconclusive"}),
        ({"never_hits": True, "bypassed": True}, BLIND | {"timing": "inconclusive"}),
    ],
    ids=lambda value: "-".join(value) or "none",
)
def test_each_fault_is_found_by_its_own_check(faults, expected):
    assert not_passed(Server(**faults)) == expected


def test_a_leak_that_the_counts_hide_shows_in_the_timing():
    assert not_passed(Server(scope=shared, hides_from=B))["timing"] == "fail"


def test_a_leak_between_any_two_callers_is_found():
    server = Server(scope=lambda caller, salt: (caller == A, salt))
    assert not_passed(server, Callers((A, B, C))) == {"cross-scope": "fail"}


def test_a_peer_must_share():
    callers = Callers((A, B), peers=(C,))
    assert not_passed(Server(), callers) == {"own-scope": "fail"}
    assert not_passed(Server(scope=lambda caller, salt: (caller == B, salt)), callers) == {}


@pytest.mark.parametrize("spread", [itertools.cycle, lambda pods: iter(lambda: random.choice(pods), None)])
def test_replicas_behind_one_url_neither_raise_an_alarm_nor_hide_a_leak(spread):
    assert not_passed(Server(route=spread(range(4)))) == {}
    assert not_passed(Server(route=spread(range(4)), scope=shared)) == LEAK


def test_each_rank_is_checked_though_no_client_can_choose_one(monkeypatch):
    monkeypatch.setattr(secrets, "token_hex", lambda size: random.randbytes(size).hex())
    assert not_passed(Server(ranks=8), pools=8) == {}
    assert not_passed(Server(ranks=8, scope=shared), pools=8) == LEAK
    assert not_passed(Server(ranks=8, wrong_rank=5), pools=8) == {"logprobs": "fail"}
    assert not_passed(Server(ranks=8, leaky_rank=5), pools=8)["cross-scope"] == "fail"
    assert not_passed(Server(ranks=2), pools=8) == {}


def test_the_auc_counts_pairs_and_halves_ties():
    assert auc([1, 2, 5], [2, 3], confidence=0.95).value == pytest.approx(3.5 / 6)
    perfect = auc(range(20), range(20, 40), confidence=0.999)
    assert 0.5 < perfect.low < 0.9 < perfect.high == perfect.value == 1


@pytest.mark.parametrize(("shift", "truth"), [(0, 0.5), (1, 0.7602)])
def test_the_interval_covers_the_truth_as_often_as_it_says(shift, truth):
    def covers():
        samples = ([random.gauss(mean, 1) for _ in range(30)] for mean in (0, shift))
        found = auc(*samples, confidence=0.9)
        return found.low <= truth <= found.high

    assert 0.87 < sum(covers() for _ in range(1000)) / 1000 < 0.94


@pytest.mark.parametrize(
    ("server", "verdict"),
    [
        (Server(ranks=4), "pass"),
        (Server(route=itertools.cycle((0, 1))), "fail"),
        (Server(bypassed=True), "inconclusive"),
    ],
)
def test_a_router_passes_only_if_a_repeated_prompt_finds_its_pod(server, verdict):
    routers = [Session(server, A, prompt_tokens=64) for _ in range(2)]
    finding = checks.affinity(routers, Callers((A, B)))
    assert (finding.check, finding.verdict) == ("affinity", verdict)


@pytest.mark.parametrize(("evicts", "verdict"), [(0.6, "pass"), (1, "inconclusive")])
def test_a_try_whose_prompt_a_full_pool_has_evicted_is_repeated(evicts, verdict):
    for _ in range(10):
        session = Session(Crowded(evicts=evicts), A, prompt_tokens=64, pools=1)
        assert checks.cross_scope(session, Callers((A, B))).verdict == verdict
