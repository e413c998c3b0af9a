"""What one tenant's worst requests do to another's short prompt, beside stock vLLM.

    python -m tests.benchmarks.abuse [WORD ...]

Words pick cases by name. While a case runs, the other tenant sends a short text prompt ten times a second.
The table has its longest wait beyond the usual one, and how far the engine's processes grew. A case is left
after `PATIENCE`. An engine that is still stalled then is killed, and started anew for the next.
"""

import json
import os
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx2

from kvscope.sandbox.processes import kill_group
from kvscope_runtime.contract.pod import SERVING_PORT
from kvscope_runtime.gate.access import sizes
from kvscope_runtime.gate.http import body as bodies
from tests.support import bundles
from tests.support.engine import FLAGS, EnginePod, StockEngine

PATIENCE = 6.0
TEXT = sizes.max_text(FLAGS["max-model-len"]) - 1024
COMPLETE, CHAT, RESPOND = "/v1/completions", "/v1/chat/completions", "/v1/responses"
HELLO = {"role": "user", "content": "a"}
LOGPROBS = {"n": 78, "max_tokens": 20, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
ENDLESS_SCHEMA = {"type": "array", "minItems": 10_000_000}
LARGE_SCHEMA = {
    "type": "object",
    "properties": {f"p{n}": {"type": "string"} for n in range(5000)},
    "required": [f"p{n}" for n in range(5000)],
}


class Case(NamedTuple):
    path: str
    body: dict
    times: int = 1
    ends: bool = True


def constrained(schema):
    return {"prompt": "a", "structured_outputs": {"json": schema}}


def keys(count):
    return dict.fromkeys(map(str, range(count)), 0)


def cases():
    """Those that leave work behind in the engine come last."""
    parts = [{"type": "text", "text": "a"}] * (TEXT // 28)
    return {
        "16 uploads of 63 MiB that never end": Case(COMPLETE, {"prompt": "a" * (63 << 20)}, 16, ends=False),
        "20,000 messages to /v1/responses": Case(RESPOND, {"input": [HELLO] * 20_000}),
        "Within: 16,384 messages to /v1/responses": Case(RESPOND, {"input": [HELLO] * sizes.MAX_MESSAGES}),
        "Within: 1,000 wrong items to /v1/responses": Case(RESPOND, {"input": [{}] * 1000}),
        "Within: 38,000 parts of a message": Case(CHAT, {"messages": [{"role": "user", "content": parts}]}),
        "2 million keys": Case(COMPLETE, {"prompt": "a", "unknown": keys(bodies.MAX_MARKS - 16)}),
        "Within: 400,000 keys": Case(COMPLETE, {"prompt": "a", "unknown": keys(bodies.MAX_STRINGS - 16)}),
        "Within: 63 MiB in an unknown field": Case(COMPLETE, {"prompt": "a", "unknown": "a" * (63 << 20)}),
        "Within: 1 MiB to /tokenize": Case("/tokenize", {"prompt": "a" * TEXT, "return_token_strs": True}),
        "Within: 350,000 tokens to /detokenize": Case("/detokenize", {"tokens": [97] * (TEXT // 3)}),
        "Within: 1,000 calls at once": Case("/tokenize", {"messages": [HELLO] * 50}, 1000),
        "Within: 63,000 prompt logprobs": Case(COMPLETE, {"prompt": ["a" * 500] * 6, "prompt_logprobs": 20}),
        "Within: 32,760 logprobs of a chat": Case(CHAT, {"messages": [HELLO], **LOGPROBS}),
        "Within: 1,024 choices": Case(COMPLETE, {"prompt": "a", "n": sizes.MAX_CHOICES}),
        "Within: a batch of 4,096 chats": Case(f"{CHAT}/batch", {"messages": [[HELLO]] * sizes.MAX_WIDTH}),
        "8 MiB to /tokenize": Case("/tokenize", {"prompt": "a" * (8 << 20)}),
        "Within: a schema of 5,000 properties": Case(COMPLETE, constrained(LARGE_SCHEMA)),
        "A schema with minItems: 10,000,000": Case(COMPLETE, constrained(ENDLESS_SCHEMA)),
        "200 prompts with n: 1000": Case(COMPLETE, {"prompt": ["a"] * 200, "n": 1000}),
    }


def resident(leader):
    """Bytes, of all the processes in its group."""
    pages = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = stat.read_text().rpartition(")")[2].split()
            pages += int(fields[21]) if int(fields[2]) == leader else 0
    return pages * os.sysconf("SC_PAGE_SIZE")


def probe(server):
    began = time.monotonic()
    body = {"model": bundles.MODEL, "prompt": "hello world", "max_tokens": 1}
    with suppress(httpx2.TimeoutException):
        server.http.post(
            COMPLETE, json=body, headers=server.headers("b"), timeout=PATIENCE
        ).raise_for_status()
    return time.monotonic() - began


def message(server, case):
    lengths = {"max_output_tokens" if case.path == RESPOND else "max_tokens": 1}
    content = json.dumps({"model": bundles.MODEL, **lengths, **case.body}, separators=(",", ":")).encode()
    head = (
        f"POST {case.path} HTTP/1.1\r\nHost: pod\r\nContent-Type: application/json\r\n"
        f"Authorization: {server.headers('a')['Authorization']}\r\n"
        f"Content-Length: {len(content) + (not case.ends)}\r\n\r\n"
    )
    return head.encode() + content


def run(server, case):
    """The other's longest extra wait, the growth in bytes, and the statuses that the sender got."""
    data, leader = message(server, case), server.process.popen.pid
    connections, statuses = [], Counter()

    def abuse():
        with suppress(OSError):
            for _ in range(case.times):
                connections.append(socket.create_connection((server.address, SERVING_PORT)))
                connections[-1].sendall(data)
            for connection in connections if case.ends else connections[::-1]:
                if status := connection.recv(12)[9:].decode():
                    statuses[status] += 1

    usual = statistics.median(probe(server) for _ in range(5))
    waits, before = [], resident(leader)
    peak, deadline = before, time.monotonic() + PATIENCE
    (sender := threading.Thread(target=abuse)).start()
    while sender.is_alive() and time.monotonic() < deadline:
        waits.append(probe(server))
        peak = max(peak, resident(leader))
        sender.join(0.1)
    for connection in list(connections):
        with connection, suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
    waits.append(probe(server))
    return max(waits) - usual, peak - before, statuses, waits[-1] >= PATIENCE


def measure(start, chosen):
    server = None
    try:
        for name, case in chosen.items():
            server = server or start().__enter__()
            wait, growth, statuses, stalled = run(server, case)
            answers = ", ".join(status + f" x {n}" * (n > 1) for status, n in statuses.items()) or "none yet"
            over = "over " * (wait > PATIENCE - 0.5)
            yield name, f"{over}{max(wait, 0):.2f} s | {max(growth, 0) >> 20} MiB | {answers}"
            if stalled:
                kill_group(server.process.popen.pid)
                server.stop()
                server = None
    finally:
        if server:
            server.stop()


if __name__ == "__main__":
    chosen = {name: case for name, case in cases().items() if any(w in name for w in sys.argv[1:] or [""])}
    with tempfile.TemporaryDirectory() as root:
        tenants = bundles.private("a", "b")
        ours = dict(measure(lambda: EnginePod(tempfile.mkdtemp(dir=root), **tenants), chosen))
        print("| One tenant sends | kvscope: wait | Memory | Answers | Stock: wait | Memory | Answers |")
        print("|---" * 7 + "|")
        for name, stock in measure(lambda: StockEngine(tempfile.mkdtemp(dir=root)), chosen):
            print(f"| {name} | {ours[name]} | {stock} |", flush=True)
