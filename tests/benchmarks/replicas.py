"""Reuse over three replicas, behind the plain Service and behind the router example, against one large pod.

    python -m tests.benchmarks.replicas

Four live engines in a sandbox. Every way of routing gets the same conversations, from an empty cache.
"""

import contextlib
import random
import tempfile
from pathlib import Path

from kvscope.api import names
from kvscope.sandbox.engine import engine_python
from kvscope.sandbox.hub import Hub
from kvscope.sandbox.resources import resource
from kvscope.sandbox.sandbox import Sandbox
from tests.e2e.site import CACHE, MODEL, POOL_TOKENS, Site
from tests.support.cluster import Cluster
from tests.support.router import router
from tests.support.waiting import eventually

REPLICAS = 3
TENANTS = 12
REQUESTS = 400
OPEN_CONVERSATIONS = (12, 36)
"""With the first the pools hold every conversation until it ends; with the second they must evict."""


def turns(open_at_once):
    """Gives (tenant's number, session, messages). Conversations have 3 to 8 turns, in random order."""
    draw = random.Random(open_at_once)

    def begin():
        return draw.randrange(TENANTS), draw.randbytes(8).hex(), draw.randint(3, 8), []

    conversations = [begin() for _ in range(open_at_once)]
    for _ in range(REQUESTS):
        index = draw.randrange(open_at_once)
        tenant, session, length, messages = conversations[index]
        messages.append({"role": "user", "content": draw.randbytes(draw.randint(20, 60)).hex()})
        yield tenant, session, list(messages)
        messages.append({"role": "assistant", "content": draw.randbytes(draw.randint(10, 40)).hex()})
        if len(messages) == 2 * length:
            conversations[index] = begin()


def serve(stack, cluster, hub, *, replicas, tokens):
    site = Site(cluster, stack.enter_context(cluster.namespace("replicas")), hub)
    site.commit(MODEL)
    site.kubectl.apply(
        resource("Model", MODEL, source=site.source(MODEL), interval="1h"),
        site.cache_namespace(
            replicas=replicas, engine={"maxLoras": 0}, cache={"sizePerDevice": f"{tokens}Ki"}
        ),
    )
    site.settle(version=1, pods=replicas)
    return site, site.admitted(TENANTS)


def empty_caches(site):
    before = site.status()["enforcedSerial"]
    site.kubectl("annotate", "--overwrite", f"cachenamespace/{CACHE}", f"{names.ROTATE}=after-{before}")
    eventually(lambda: site.status()["enforcedSerial"] > before)


def reuse(site, tenants, open_at_once, *, url=None, sessions=False):
    empty_caches(site)
    reused = total = 0
    for tenant, session, messages in turns(open_at_once):
        headers = {"X-Session-ID": session} if sessions else {}
        chats = site.client(tenants[tenant], url=url).chat.completions
        usage = chats.create(model=MODEL, messages=messages, max_tokens=1, extra_headers=headers).usage
        reused += usage.prompt_tokens_details.cached_tokens
        total += usage.prompt_tokens
    return reused / total


def main():
    engine_python()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sandbox = Sandbox(folder / "sandbox")
        sandbox.up()
        stack.callback(sandbox.down)
        cluster = Cluster(sandbox.kubectl)
        hubs = [stack.enter_context(Hub()) for _ in range(2)]
        large = serve(stack, cluster, hubs[0], replicas=1, tokens=REPLICAS * POOL_TOKENS)
        small = serve(stack, cluster, hubs[1], replicas=REPLICAS, tokens=POOL_TOKENS)
        url = stack.enter_context(router(small[0].kubectl, folder, service_url=small[0].url))
        print("| Open conversations | Routing | Reuse | Against one large pod |\n|---|---|---|---|")
        for count in OPEN_CONVERSATIONS:
            shares = {
                "one large pod": reuse(*large, count),
                "plain Service": reuse(*small, count),
                "router, `X-Session-ID`": reuse(*small, count, url=url, sessions=True),
                "router, by credential": reuse(*small, count, url=url),
            }
            for name, share in shares.items():
                print(
                    f"| {count} | {name} | {share:.1%} | {share / shares['one large pod']:.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
