"""The engine core's CPU time per request, as a ratio to stock vLLM with per-tenant salts.

    python -m tests.support.inside 0.36 -m tests.benchmarks.scheduler_cpu [--sync] [--no-hashing]

Timed: making the request (which hashes its prompt), adding it, and every `schedule` and `update_from_output`
until its 64th token. 32 requests run at once in a full pool of 8,192 blocks of 16 tokens. Prompts start at
512 to 1,536 tokens, half of the requests continue an earlier one, and half call a tool. kvscope has Adaptive
eviction, and a guarantee and a limit for every scope. The two take turns, 100 requests at a time.
"""

import argparse
import gc
import random
import statistics
import time

from kvscope_runtime.contract.bundle import Amount, Budget
from kvscope_runtime.contract.engine import PublicTokens
from tests.support.rig import Rig, policy, stamp

CONCURRENT, ROUND, TOOL_CALL = 32, 100, 8
SYSTEM = PublicTokens("system", tuple(range(256)))
MODELS = {
    "full": {},
    "gemma-3": {"layout": ("window",) * 5 + ("full",), "window": 1024, "blocks": 6 * 8192},
    "gpt-oss": {"layout": ("window", "full"), "window": 128, "blocks": 2 * 8192},
    "qwen-3.5": {"layout": ("mamba",) * 3 + ("full",), "block_size": 528, "blocks": 4 * 248},
}
"""Each pool holds as many tokens."""


class TimedRig(Rig):
    """Leaves the pretend model and the API server's work out of the time."""

    untimed = 0.0

    def execute(self, plan):
        start = time.thread_time()
        output = super().execute(plan)
        self.untimed += time.thread_time() - start
        return output

    def sample(self, request, plan):
        return [] if request.is_prefill_chunk else [_word(request.prompt_token_ids)]

    def receive(self, batch):
        pass

    def run(self, prompts, *, hashing):
        made = None if hashing else [self.request(who, tokens, max_tokens=64) for who, tokens in prompts]
        self.untimed, start = 0.0, time.thread_time()
        for index, (who, tokens) in enumerate(prompts):
            self.now += 0.5  # Adaptive's tables grow with the ages in them.
            self.scheduler.add_request(made[index] if made else self.request(who, tokens, max_tokens=64))
            self.step()
            while len(self.scheduler.requests) >= CONCURRENT:
                self.step()
        return (time.thread_time() - start - self.untimed) / len(prompts)


def _word(prompt):
    return TOOL_CALL - prompt[-1] % 2


def traffic(scopes, *, system):
    rng, recent = random.Random(0), []
    while True:
        if len(recent) > 2 * CONCURRENT and rng.random() < 0.5:
            who, tokens = recent.pop(rng.randrange(len(recent) - CONCURRENT))
            tokens = [*tokens, *[_word(tokens)] * 64, *rng.choices(range(50_000), k=100)]
        else:
            who = stamp(rng.choice(scopes))
            tokens = [*system, *rng.choices(range(50_000), k=rng.randint(512, 1536) - len(system))]
        recent = [*recent[-150:], (who, tokens)] if len(tokens) < 3000 else recent
        yield who, tokens


def measure(model, count, arguments):
    shape = {"blocks": 8192, "block_size": 16, "max_model_len": 4096, "batch_tokens": 8192}
    shape |= MODELS[model]
    stock, ours = (TimedRig(stock=stock, asynchronous=not arguments.sync, **shape) for stock in (True, False))
    scopes = [f"tenant/{number}" for number in range(count)]
    budget = Budget(guaranteed=Amount(share=0.5 / count), limit=Amount(share=0.5))
    public = (SYSTEM,) if arguments.public else ()
    ours.configure(policy(budgets=dict.fromkeys(scopes, budget), eviction="Adaptive", public=public))
    if public:
        ours.warm(SYSTEM)
    ours.scheduler.kvscope.endings._marks = frozenset({TOOL_CALL})
    gc.collect()
    gc.freeze()  # As the engine core does once it has started.
    source, rounds = traffic(scopes, system=SYSTEM.tokens if public else ()), []
    for number in range(arguments.rounds + 5):
        prompts = [next(source) for _ in range(ROUND)]
        order = (stock, ours) if number % 2 else (ours, stock)
        seconds = {rig: rig.run(prompts, hashing=not arguments.no_hashing) for rig in order}
        rounds.append((seconds[stock], seconds[ours]))
    theirs, own = (statistics.mean(column) for column in zip(*rounds[5:], strict=True))
    times = f"stock {theirs * 1e6:.0f} us, kvscope {own * 1e6:.0f} us"
    print(f"{model}, {count:>6,} scopes: {times}: {own / theirs:.3f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sync", action="store_true", help="the CPU build's scheduler, not the GPU's")
    parser.add_argument("--no-hashing", action="store_true", help="leave out the hashing of prompts")
    parser.add_argument("--public", action="store_true", help="start every prompt with 256 public tokens")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=["full"], help="whose groups of layers")
    parser.add_argument("--scopes", nargs="+", type=int, default=[10, 10_000])
    parser.add_argument("--rounds", type=int, default=40)
    parsed = parser.parse_args()
    for name in parsed.model:
        for scope_count in parsed.scopes:
            measure(name, scope_count, parsed)
