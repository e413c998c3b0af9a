"""Seeded synthetic traces, each a known hazard for a cache that tries to be clever.

Each function yields an owner and a prompt, as a list of block ids, and may add the second at which it is sent
and whether its answer calls a tool. `prompts` makes a trace of them.
"""

import heapq
import itertools
import random

from kvscope.cli.simulate.trace import Numbering, Prompt

BLOCK_SIZE = 512


def _document(name, length):
    return [(name, position) for position in range(length)]


def _documents(rng, count):
    return [_document(rng.random(), rng.randint(4, 28)) for _ in range(count)]


def looping(rng):
    """A batch job that goes over the same documents again and again."""
    yield from itertools.cycle(enumerate(_documents(rng, 300)))


def uniform(rng):
    """Nothing to learn: every document is as likely as any other."""
    documents = list(enumerate(_documents(rng, 600)))
    while True:
        yield rng.choice(documents)


def popular(rng, count=3000):
    """Questions on documents whose popularity follows Zipf's law."""
    documents = list(enumerate(_documents(rng, count)))
    weights = list(itertools.accumulate(1 / rank**0.9 for rank in range(1, count + 1)))
    while True:
        owner, document = rng.choices(documents, cum_weights=weights)[0]
        yield owner, document + _document(rng.random(), rng.randint(0, 2))


def shifting(rng):
    """The working set is replaced at once, so what was most used becomes worthless."""
    while True:
        documents = list(enumerate(_documents(rng, rng.randint(50, 250))))
        for _ in range(rng.randint(400, 1500)):
            yield rng.choice(documents)


def drifting(rng):
    """Recency is all that matters, which is LRU's best case."""
    stack = list(enumerate(_documents(rng, 2000)))
    for number in itertools.count():
        if rng.random() < 0.2:
            stack.insert(0, (number, *_documents(rng, 1)))
            stack.pop()
        else:
            stack.insert(0, stack.pop(min(int(rng.expovariate(1 / 80)), len(stack) - 1)))
        yield stack[0]


def twice(rng):
    """Each document is used exactly twice, so having been reused means being dead."""
    return _sessions(
        rng, turns=lambda: 2, pause=lambda: rng.expovariate(1 / 60), system=0, step=lambda: rng.randint(4, 16)
    )


def scanned(rng):
    """Steady traffic, now and then swamped by a burst of one-off prompts."""
    steady = popular(rng, count=400)
    while True:
        yield from itertools.islice(steady, rng.randint(200, 800))
        yield from enumerate(_documents(rng, rng.randint(100, 400)))


def questions(rng):
    """A few questions on each of many long documents, among short chats: few hits, and each one large."""
    while True:
        events = [
            (rng.random(), 0, _document(rng.random(), rng.choice([0, 0, 0, 1, 2]))) for _ in range(1700)
        ]
        for owner in range(450):
            document, when = _document(rng.random(), rng.randint(5, 110)), rng.random() ** 1.5
            for _ in range(rng.choice([1, 1, 2, 4, 6, 10, 16])):
                events.append((when, owner, document + _document(rng.random(), rng.random() < 0.2)))
                when += (1 - when) * rng.uniform(0, 0.6)
        yield from ((owner, blocks) for _, owner, blocks in sorted(events))


def _sessions(rng, *, turns, pause, system, step):
    due, numbers = [], itertools.count()
    for arrival in itertools.count():
        number = next(numbers)
        heapq.heappush(due, (arrival, number, _document(("system", number % 4), system), turns()))
        while due and due[0][0] <= arrival:
            when, number, blocks, left = heapq.heappop(due)
            blocks = blocks + _document(rng.random(), step())
            yield number, blocks
            if left > 1:
                heapq.heappush(due, (when + pause(), number, blocks, left - 1))


def agents(rng):
    """Long sessions behind a large system prompt, which grow by a tool's result and return soon."""
    return _sessions(
        rng,
        turns=lambda: rng.randint(3, 30),
        pause=lambda: rng.lognormvariate(1, 0.8),
        system=12,
        step=lambda: rng.randint(1, 4),
    )


def chats(rng):
    """Most end after a turn, and a few go on for long."""
    return _sessions(
        rng,
        turns=lambda: min(int(rng.paretovariate(1.3)), 30),
        pause=lambda: rng.lognormvariate(5, 1),
        system=1,
        step=lambda: rng.randint(1, 12),
    )


def tools(rng, *, rewrites=False):
    """Agents, each at a speed of its own, that call tools in quick succession and then wait for a person."""
    due, numbers = [(0.0, 0, [])], itertools.count(1)
    while True:
        when, number, blocks = heapq.heappop(due)
        if not blocks:
            heapq.heappush(due, (when + rng.expovariate(1 / 10), next(numbers), []))
            blocks = _document(rng.random(), rng.randint(10, 60))
        blocks = blocks[: len(blocks) - rewrites] + _document(rng.random(), rng.randint(1, 2))
        calls_tool = rng.random() < 0.7
        yield number, blocks, when, calls_tool
        if calls_tool or rng.random() < 0.8:
            pause = (2, 5, 20)[number % 3] if calls_tool else 100
            heapq.heappush(due, (when + pause * rng.lognormvariate(0, 0.7), number, blocks))


def rewriting(rng):
    """The same agents, but each turn replaces the end of the last prompt."""
    return tools(rng, rewrites=True)


def surging(rng):
    """LRU's best case again, at a rate that jumps up to thirtyfold and now and then stops for an hour."""
    source, when = drifting(rng), 0.0
    while True:
        rate = rng.choice([0.1, 0.3, 1, 3])
        for owner, blocks in itertools.islice(source, rng.randint(50, 600)):
            yield owner, blocks, (when := when + rng.expovariate(rate)), False
        when += 3600 * (rng.random() < 0.3)


def changing(rng):
    """One kind of traffic gives way to another, so what was learnt turns wrong."""
    while True:
        for workload in (looping, drifting, chats, agents):
            yield from itertools.islice(workload(rng), 1500)


WORKLOADS = {
    one.__name__: one
    for one in (
        looping,
        shifting,
        agents,
        uniform,
        popular,
        drifting,
        chats,
        twice,
        scanned,
        questions,
        tools,
        rewriting,
        surging,
        changing,
    )
}


def prompts(name, *, count, seed=0, tenants=16):
    rng, numbering = random.Random(seed), Numbering()
    return [
        Prompt(len(ids) * BLOCK_SIZE + 100, numbering.chain(ids), f"tenant-{owner % tenants}", *more or [at])
        for at, (owner, ids, *more) in enumerate(itertools.islice(WORKLOADS[name](rng), count))
    ]
