import time

import pytest

from kvscope.controllers.gather import Collection
from kvscope.controllers.polling import delay
from kvscope.controllers.watches import WatchHealth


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
