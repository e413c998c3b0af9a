"""Who is held back, let in, suspended and refused, with a list in place of vLLM's queues."""

import pytest

from kvscope_runtime.cache.accounts import UNLIMITED, Account, Visit
from kvscope_runtime.cache.admission import Admission
from kvscope_runtime.contract.engine import Stamp


class Bench:
    def __init__(self):
        self.now, self.running, self.refused, self.needs, self.holds = 0.0, [], [], {}, {}
        self.admission = Admission(self, clock=lambda: self.now, steps_per_block=1)
        self.account = Account()
        self.account.limit = 10

    def send(self, blocks, *, worst_case=100, ticket=None, width=1, account=None):
        ticket = ticket or len(self.needs) + 100
        visit = Visit(
            Stamp("s", "a", "1", "c"), account or self.account, prompt_tokens=1, ticket=ticket, width=width
        )
        visit.worst_case, self.needs[visit] = worst_case, blocks
        self.admission.arrive(visit)
        return visit

    def step(self, seconds=1):
        self.admission.review()
        for visit in self.running:
            self.admission.begin(visit)
            visit.account.running += self.growth(visit)
            self.holds[visit] = self.needs[visit]
        self.admission.thin_out()
        self.now += seconds

    def finish(self, visit):
        self.suspend(visit)
        self.admission.leave(visit)

    def growth(self, visit):
        return self.needs[visit] - self.holds.get(visit, 0)

    def start(self, visit):
        self.running.append(visit)

    def suspend(self, visit):
        self.running.remove(visit)
        visit.account.running -= self.holds.pop(visit, 0)

    def free_seats(self):
        return 100

    def refuse(self, visits, why):
        self.refused += visits
        for visit in visits:
            self.admission.leave(visit)


@pytest.fixture
def bench():
    return Bench()


def test_requests_that_cannot_pass_the_limit_start_at_once_and_are_never_reviewed(bench):
    visits = [bench.send(1, worst_case=5) for _ in range(2)]
    assert (bench.running, bench.admission.watched) == (visits, {})


def test_one_request_always_runs_and_the_next_waits_for_it(bench):
    large, small = bench.send(50), bench.send(1)
    other = bench.send(1, account=Account())
    bench.step(3)
    assert (bench.running, bench.admission.held_back) == ([large, other], 1)
    bench.finish(large)
    bench.step()
    assert (bench.running, bench.admission.held_back, small.waited) == ([other, small], 0, 3)


def test_requests_are_let_in_by_their_prompts_in_order_of_arrival(bench):
    first, second, too_large, would_fit = (bench.send(blocks) for blocks in (3, 3, 6, 1))
    bench.step()
    assert (bench.running, list(bench.account.held_back)) == ([first, second], [too_large, would_fit])


def test_the_newest_is_suspended_when_they_grow_into_the_limit_and_resumes_first(bench):
    old, new, waiting = bench.send(4), bench.send(4), bench.send(4)
    bench.step()
    bench.needs[old] = bench.needs[new] = 6
    bench.step()
    assert (bench.running, list(bench.account.held_back), bench.account.running) == ([old], [new, waiting], 6)


def test_after_max_wait_only_a_call_that_has_not_begun_is_refused(bench):
    bench.account.max_wait = 5
    _, sibling, stranger = (
        bench.send(10, ticket=1),
        bench.send(10, ticket=1, width=0),
        bench.send(10, ticket=2),
    )
    bench.step(4)
    bench.step(1)
    assert bench.refused == []
    bench.step()
    assert (bench.refused, stranger.waited, list(bench.account.held_back)) == ([stranger], 5, [sibling])


def test_a_request_that_leaves_while_it_waits_is_forgotten(bench):
    first, second = bench.send(10), bench.send(10)
    bench.admission.leave(second)
    bench.step()
    assert (bench.running, bench.admission.held_back, bench.admission.watched) == ([first], 0, {})


def test_past_max_concurrent_requests_wait_and_past_max_queued_a_whole_call_is_refused(bench):
    bench.account.limit, bench.account.max_concurrent, bench.account.max_queued = UNLIMITED, 1, 2
    first, second = bench.send(1), bench.send(1)
    batch = [bench.send(1, ticket=1, width=width) for width in (2, 0)]
    third, fourth = bench.send(1), bench.send(1)
    bench.step()
    assert (bench.running, list(bench.account.held_back)) == ([first], [second, third])
    assert (bench.refused, second.held_for) == ([*batch, fourth], "max-concurrent")
