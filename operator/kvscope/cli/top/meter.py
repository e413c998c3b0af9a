"""Keeps `kvscope top` up to date."""

import asyncio
import time
from collections import defaultdict, deque
from dataclasses import replace

from rich.console import Console, Group
from rich.live import Live

from kvscope.cli.cluster.connection import Cluster
from kvscope.cli.errors import CliError
from kvscope.cli.output import line, paragraphs
from kvscope.cli.top.scraping import Scrape, scrape
from kvscope.cli.top.usage import MOST_FLAGS, Usage, draw, usage_of
from kvscope.plan.access.sharing import decide_sharing
from kvscope.plan.core.fleet import Fleet
from kvscope.plan.core.world import World

_REREAD = 10.0
"""How often pods and policies are listed again, which costs the API server more than a scrape does."""


class Meter:
    def __init__(self, cluster: Cluster, name: str | None, *, window: float | None, direct: bool) -> None:
        self._cluster = cluster
        self._name = name
        self._window = window
        self._direct = direct
        self._world: World | None = None
        self._scrapes: dict[str, deque[Scrape]] = defaultdict(deque)

    async def read(self) -> list[Usage]:
        """Traffic is that of the window, or since the pods started at the first reading and without one."""
        if self._world is None or time.time() - self._world.now > _REREAD:
            self._world = await self._cluster.world("Pod")
        usages = []
        for cache in self._cluster.caches(self._world, self._name):
            fleet = Fleet(cache, self._world)
            now = await scrape(self._cluster, [pod.child for pod in fleet.ready_pods], direct=self._direct)
            sharing = decide_sharing(cache, self._world)
            usage = usage_of(cache.name, sharing, now, since=self._baseline(cache.name, now))
            workers = max((len(fleet.workers_of(pod)) for pod in fleet.ready_pods), default=0)
            usages.append(replace(usage, nodes=1 + workers))
        return usages

    def _baseline(self, cache: str, now: Scrape) -> Scrape | None:
        if self._window is None:
            return None
        past = self._scrapes[cache]
        while len(past) > 1 and now.time - past[1].time >= self._window:
            past.popleft()
        past.append(now)
        return past[0] if len(past) > 1 else None


def require_metrics(usages: list[Usage]) -> None:
    unread = [f"{pod}: {cause}" for usage in usages for pod, cause in usage.unread_pods.items()]
    if unread and not any(usage.pods for usage in usages):
        raise CliError(
            f"no pod's metrics could be read ({unread[0]}); let the API server reach port 8001, "
            "or give --direct where this machine reaches the pods' addresses"
        )


async def watch(meter: Meter, *, interval: float) -> None:
    """Until Ctrl-C."""
    console, usages = Console(), await meter.read()
    require_metrics(usages)
    with Live(console=console, auto_refresh=False, vertical_overflow="crop") as live:
        while True:
            most = max(console.height // len(usages) - 6 - MOST_FLAGS, 1)
            lines = [line(part) for part in paragraphs(draw(usage, most=most) for usage in usages)]
            for text in lines:
                text.no_wrap, text.overflow = True, "ellipsis"
            live.update(Group(*lines), refresh=True)
            await asyncio.sleep(interval)
            usages = await meter.read()
