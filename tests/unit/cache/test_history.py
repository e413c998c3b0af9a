import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from kvscope_runtime.cache.forecast import AGES, TICKS_PER_SECOND, Forecast
from kvscope_runtime.cache.history import KINDS, LONGEST_PATH, History


def new_history():
    return History(blocks=16, block_size=4, clock=itertools.count().__next__)


def chain(text):
    return [text[: end + 1] for end in range(len(text))]


def send(history, scope, text):
    known, *_ = history.recall(scope, chain(text), matched=0)
    return known, history.record(scope, chain(text), prompt_blocks=len(text), new=len(text) - known)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.text("xy", max_size=8)), max_size=40))
def test_it_knows_exactly_what_the_same_scope_has_sent(requests):
    history, sent = new_history(), set()
    for scope, text in requests:
        known, trails = send(history, scope, text)
        assert known == sum((scope, block) in sent for block in chain(text))
        assert [mark for trail in trails for mark in trail.marks] == list(map(hash, chain(text)))
        sent |= {(scope, block) for block in chain(text)}


def test_memory_is_bounded_and_a_flood_does_not_wipe_a_quiet_scope():
    history = new_history()
    history.memory.capacity = 2000
    send(history, "quiet", "abc")
    for number in range(1000):
        send(history, "flood", chr(1000 + number) * 10)
    assert history.memory.used <= 2000
    assert len(history.forecast._kind) < 50
    assert send(history, "quiet", "abc")[0] == 3
    assert send(history, "flood", chr(1000) * 10)[0] == 0


def test_a_prompt_that_forks_at_every_block_costs_bounded_work():
    history = new_history()
    for length in range(200, 0, -1):
        send(history, "a", "x" * length + "y")
    send(history, "a", "x" * 200)
    known, trails = send(history, "a", "x" * 150 + "y")
    assert known == 151
    assert len(trails) <= LONGEST_PATH


def kind_after(pauses, *, calls_tool, words="x"):
    now = 0
    history = History(blocks=16, block_size=4, clock=lambda: now)
    for turn, pause in enumerate([0, *pauses], start=1):
        now += pause
        history.recall("a", hashes := chain(words * turn), matched=0)
        [trail] = history.record("a", hashes, prompt_blocks=len(hashes), new=1, calls_tool=calls_tool)
    return trail.kind


def test_a_conversations_kind_follows_its_pace_and_its_ending_and_not_its_words():
    paces = [[seconds] * 6 for seconds in (0, 2, 5, 15, 50, 1e7)]
    kinds = {kind_after(pauses, calls_tool=calls) for pauses in paces for calls in (False, True)}
    assert len(kinds) == 2 * len(paces)
    assert kinds <= set(range(KINDS))
    quick, slow = (kind_after([seconds] * 6, calls_tool=True) for seconds in (4, 50))
    assert kind_after([4] * 6, calls_tool=True, words="y") == quick
    assert kind_after([4] * 5 + [20], calls_tool=True) == quick
    assert kind_after([4] * 6 + [50] * 4, calls_tool=True) == slow


def teach(forecast, *, returning, requests):
    """Of two kinds, one is asked for after 20 requests and the other never."""
    waiting = []
    for _ in range(requests):
        forecast.tick()
        waiting.append([forecast.watch(kind, 5) for kind in (0, 1)])
        if len(waiting) > 20:
            for kind, slot in enumerate(waiting.pop(0)):
                forecast.end(slot, 5, hit=kind == returning)


def test_the_forecast_learns_which_kind_returns_and_unlearns_it_soon():
    forecast, young = Forecast(2, lambda: forecast.requests / TICKS_PER_SECOND), AGES.index(11)
    assert forecast.at_least[0][young] == 0
    teach(forecast, returning=0, requests=4000)
    assert forecast.at_least[0][young] > forecast.at_most[1][young]
    teach(forecast, returning=1, requests=300)
    assert forecast.at_least[1][young] > forecast.at_most[0][young]
