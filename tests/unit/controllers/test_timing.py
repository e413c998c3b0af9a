import asyncio
import time

import pytest

from kvscope.controllers.gather import Collection
from kvscope.controllers.polling import Poller, delay
from kvscope.controllers.priority import RightOfWay
from kvscope.controllers.watches import WatchHealth
from kvscope.plan.core.lookups import KeysLookup
from kvscope.sources.protocol import SourceError


@pytest.mark.parametrize(
    ("failures", "retry_after", "expected"),
    [(0, None, 300), (1, None, 2), (4, None, 16), (99, None, 300), (1, 90, 90)],
)
def test_polls_back_off_up_to_the_interval_and_honour_retry_after(failures, retry_after, expected):
    pause = delay(300, failures=failures, retry_after=retry_after)
    assert pause == pytest.approx(expected, rel=0.11) and pause >= (retry_after or 0)


def test_a_watch_is_dead_once_it_has_missed_a_change_and_until_it_speaks():
    health, tenants, pods = WatchHealth(patience=-1), Collection("Tenant"), Collection("Pod")
    listed = time.monotonic()
    health.heard(pods)
    for collection in (tenants, pods):
        health.changed(collection, since=listed)
    assert health.dead() == ["Tenant"]
    health.heard(tenants)
    assert health.dead() == []


async def spin():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.mark.parametrize(("gap", "down", "fetches"), [(3600, False, 2), (0, False, 21), (0, True, 1)])
async def test_keys_are_refetched_on_demand_but_once_in_a_gap_and_not_from_a_failing_issuer(
    gap, down, fetches
):
    lookup, asked = KeysLookup(interval=3600, issuer="https://issuer.invalid"), []

    async def resolve(lookup, last):
        asked.append(lookup)
        if down:
            raise SourceError("SourceUnavailable", "down", retry_after=3600)

    poller = Poller(resolve, wake=lambda: None, refetch_gap=gap)
    poller.keep({lookup.key: lookup})
    await spin()
    for _ in range(20):
        poller.refetch_keys(lookup.name)
        poller.refetch_keys("an inline set")
        await spin()
    poller.keep({})
    assert len(asked) == fetches


async def test_routine_work_waits_for_every_claim_but_not_for_ever():
    way = RightOfWay(longest=3600)
    for claimant in "ab":
        way.claim(claimant)
    routine = asyncio.create_task(way.give_way())
    for claimant in "ab":
        await spin()
        assert not routine.done()
        way.release(claimant)
    await routine

    way = RightOfWay(longest=0.01)
    way.claim("never released")
    await asyncio.wait_for(way.give_way(), 60)
