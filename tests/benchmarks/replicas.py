"""Reuse over four pods as a ratio to one pod of the same total size, their balance, and what a fifth moves.

    python -m tests.benchmarks.replicas TRACE [--blocks N ...] [--draws N]

Unmodified clients send the trace through real HAProxy, with no session name: a third of the tenants use Chat
Completions, a third Responses and a third Anthropic's Messages. Each stream stays open for 15 seconds of the
trace's time. The pods only note what reaches them; each one's share then runs through kvscope's cache.

vllm-router gets Chat Completions alone, since it drops credentials elsewhere. Its hash needs a session's name
and gets the key. The plain Service is a random choice for each request. It counts tokens and requests, so
any machine gives much the same figures. Through vllm-router, streams end at once.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import tempfile
from collections import Counter, deque
from dataclasses import dataclass, replace
from pathlib import Path

import anthropic
import httpx2
import openai
from aiohttp import web

from kvscope.cli.simulate.tenants import assign_tenants, salted
from kvscope.cli.simulate.trace import read_trace
from kvscope.sandbox.installs import cached, uv
from kvscope.sandbox.processes import Process, answers, free_port
from kvscope_runtime.contract.pod import SERVING_PORT
from tests.benchmarks.ranks import BLOCK_SIZE, reused
from tests.support.router import ADDRESS, Network
from tests.support.waiting import eventually

PODS = 4
OPEN_SECONDS = 15
VLLM_ROUTER = "vllm-router==0.1.17"
BYTES_PER_TOKEN, ROUTER_BUFFER = 4, 2 << 20


@dataclass(frozen=True)
class Turn:
    tenant: str
    at: float
    system: str
    messages: list

    @property
    def opening(self):
        return self.system, self.messages[0]["content"]


def first_blocks(prompts):
    """For each request, a name for its first block after the system prompt."""
    return [one.tenant for one in assign_tenants([replace(p, tenant=None) for p in prompts], len(prompts))]


def turns_of(prompts):
    """A trace has no text, so a block is a word. A request that begins with all of an earlier first request
    is a later turn of it. Any other is a first turn, so two questions on one document are two conversations.
    """
    named = zip(prompts, first_blocks(prompts), strict=True)
    users = Counter(block for block, _ in {(b, name) for one, name in named for b in one.blocks})
    first_messages = {}
    for number, prompt in enumerate(prompts):
        words = [f"{block:07} " for block in prompt.blocks]
        system = sum(users[block] > 1 for block in prompt.blocks)
        ends = (at for at, block in enumerate(prompt.blocks, 1) if block in first_messages)
        if end := next(ends, None):
            rest = "".join(words[end:])
            # Only its size can matter, and only if the router cannot hold it.
            rest += "x" * ROUTER_BUFFER * (prompt.tokens * BYTES_PER_TOKEN > ROUTER_BUFFER)
            texts = [first_messages[prompt.blocks[end - 1]], "Yes.", rest or "Again."]
        else:
            texts = ["".join(words[system:]) + f"Question {number}"]
            first_messages |= dict.fromkeys(prompt.blocks[system:][-1:], texts[0])
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        yield Turn(prompt.tenant, prompt.at, "System " + "".join(words[:system]), messages)


class Pods:
    def __init__(self, network):
        self._network, self._arrivals = network, deque()
        self.addresses = [network.pod(self._handle) for _ in range(PODS)]

    async def _handle(self, request):
        if request.method == "GET":
            return web.json_response({})
        if not (await request.json()).get("stream"):
            return web.Response(text=request.app[ADDRESS])
        self._arrivals.append((request.app[ADDRESS], ended := asyncio.Event()))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b": open\n\n")
        if self._holds:
            await ended.wait()
        return response

    def add(self):
        return self._network.pod(self._handle)

    def replay(self, url, turns, *, apis, holds=True):
        """Gives each request's pod."""
        self._holds = holds
        clients, placement, streams = {}, [], deque()

        def end(until):
            while streams and streams[0][0] <= until:
                _, ended, stream = streams.popleft()
                self._network.loop.call_soon_threadsafe(ended.set)
                stream.response.read()

        for turn in turns:
            end(turn.at - OPEN_SECONDS)
            if turn.tenant not in clients:
                clients[turn.tenant] = apis[len(clients) % len(apis)](url, turn.tenant)
            stream = clients[turn.tenant](turn)
            pod, ended = self._arrivals.popleft()
            placement.append(pod)
            streams.append((turn.at, ended, stream))
        end(float("inf"))
        return placement


def chat(url, key, **options):
    create = openai.OpenAI(
        base_url=f"{url}/v1", api_key=key, max_retries=0, **options
    ).chat.completions.create
    return lambda t: create(
        model="m", messages=[{"role": "system", "content": t.system}, *t.messages], stream=True
    )


def chat_by_key(url, key):
    return chat(url, key, default_headers={"X-Session-ID": key})


def responses(url, key):
    create = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0).responses.create
    return lambda t: create(model="m", instructions=t.system, input=t.messages, stream=True)


def messages(url, key):
    create = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0).messages.create
    return lambda t: create(model="m", max_tokens=1, system=t.system, messages=t.messages, stream=True)


@contextlib.contextmanager
def vllm_router(pods, folder):
    def build(venv):
        uv("venv", "--python", sys.executable, venv)
        uv("pip", "install", "--python", venv / "bin" / "python", VLLM_ROUTER)

    program, port = cached("router", inputs=[VLLM_ROUTER, sys.version], build=build), free_port()
    command = [program / "bin" / "vllm-router", "--policy=consistent_hash", "--log-level=error"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    command += ["--worker-urls", *(f"http://{address}:{SERVING_PORT}" for address in pods.addresses)]
    with Process(command, log=folder / "vllm-router.log") as process:
        process.wait_until(lambda: answers(f"http://127.0.0.1:{port}/readiness"))
        yield f"http://127.0.0.1:{port}"


def homes(url, keys):
    """The pod of each conversation, when nothing spills. `keys` has its caller's, by its opening."""
    with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
        return {
            (system, first): http.post(
                "/v1/messages",
                json={"system": system, "messages": [{"role": "user", "content": first}]},
                headers={"x-api-key": key},
            ).text
            for (system, first), key in keys.items()
        }


def by_first_block(url, prompts):
    """The other reading of a trace, which has no messages: each first message is one block long."""
    openings = [(one.tenant, name) for one, name in zip(prompts, first_blocks(prompts), strict=True)]
    found = homes(url, {opening: opening[0] for opening in openings})
    return [found[opening] for opening in openings]


def busiest(placement):
    return max(Counter(placement).values()) * PODS / len(placement)


def balance(pods, url, turns, *, draws):
    """Whole conversations go to one tenant, in random order, until it has 80% of the requests."""
    sizes = Counter(turn.opening for turn in turns)
    keys, large = {turn.opening: turn.tenant for turn in turns}, 0
    for opening in random.Random(0).sample(list(sizes), len(sizes)):
        if large < 0.8 * len(turns):
            keys[opening], large = "large", large + sizes[opening]
    skewed = [replace(turn, tenant=keys[turn.opening]) for turn in turns]
    print(f"\n{len(sizes):,} conversations. With one tenant sending 80%, the busiest pod against the mean:")
    print(f"{busiest(pods.replay(url, skewed, apis=[chat])):.2f}", flush=True)
    others = [homes(url, {opening: f"{key}-{n}" for opening, key in keys.items()}) for n in range(draws)]
    print("With other keys:", *sorted(f"{busiest([h[t.opening] for t in turns]):.2f}" for h in others))

    before, fifth = homes(url, keys), pods.add()
    eventually(lambda: fifth in homes(url, {("", str(n)): "probe" for n in range(40)}).values())
    moved = sum(pod != before[opening] for opening, pod in homes(url, keys).items())
    print(f"Conversations that move when a fifth pod joins: {moved / len(keys):.1%}")


def main(trace, *, blocks, draws):
    prompts = assign_tenants(read_trace(trace, block_size=BLOCK_SIZE), 16)
    turns, scoped = list(turns_of(prompts)), salted(prompts)
    with tempfile.TemporaryDirectory() as name, Network(Path(name)) as network:
        pods = Pods(network)
        url = network.router().url
        wholes = {size: reused(scoped, [0] * len(prompts), blocks=size) for size in blocks}
        tokens = sum(one.tokens for one in prompts)
        print("| Blocks in all |", *(f"{size:,} |" for size in blocks), "Busiest pod |")
        print("| One pod reuses |", *(f"{each * BLOCK_SIZE / tokens:.1%} |" for each in wholes.values()))

        def report(way, placement):
            ratios = (reused(scoped, placement, blocks=n, pools=PODS) / whole for n, whole in wholes.items())
            print(f"| {way} |", *(f"{r:.3f} |" for r in ratios), f"{busiest(placement):.2f} |", flush=True)

        report("kvscope's router", pods.replay(url, turns, apis=[chat, responses, messages]))
        report("The same, with short first messages", by_first_block(url, prompts))
        report("Plain Service", random.Random(0).choices(pods.addresses, k=len(turns)))
        balance(pods, url, turns, draws=draws)
        with vllm_router(pods, Path(name)) as other:
            report("vllm-router", pods.replay(other, turns, apis=[chat_by_key], holds=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="in Mooncake's format, with blocks of 512 tokens")
    parser.add_argument("--blocks", nargs="+", type=int, default=(8000, 16000, 32000))
    parser.add_argument("--draws", type=int, default=3, help="further sets of keys, for the balance")
    main(**vars(parser.parse_args()))
