from kvscope_runtime.contract.bundle import Budget
from kvscope_runtime.contract.engine import CachePolicy, ScopeRule, Stamp
from kvscope_runtime.contract.features import ERASURE
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.gate.sync.erasure import ErasureRounds

POLICY = CachePolicy({"a": ScopeRule("2", Budget())})


class Stage:
    """A pod and its engine."""

    def __init__(self):
        self.pod = PodState(name="chat-0", identity="sha256:0")
        self.erasure = ErasureRounds(self.pod, self)
        self.left, self.asked = set(), []

    async def erase(self):
        self.asked.append("erase")
        return set(self.left)

    async def settle(self):
        self.asked.append("settle")

    async def erased_at(self, serial, *, leaving=(), prefixes_lag=False):
        await self.erasure.reconcile(serial, POLICY, leaving=leaving, prefixes_lag=prefixes_lag)
        return self.pod.report().erased


async def test_a_serial_is_reported_once_the_devices_are_done_and_then_the_engine_is_left_alone():
    stage = Stage()
    assert await stage.erased_at(1) == 1
    stage.left = {"a@1"}
    assert await stage.erased_at(2) == 1
    stage.left, stage.asked = set(), []
    assert [await stage.erased_at(2), await stage.erased_at(2)] == [2, 2]
    assert stage.asked == ["erase", "settle"]


async def test_what_is_retired_later_holds_up_only_later_serials():
    stage = Stage()
    await stage.erased_at(1)
    for serial, left, erased in [(2, "x", 1), (3, "xy", 1), (4, "yz", 2), (4, "z", 3), (4, "", 4)]:
        stage.left = set(left)
        assert await stage.erased_at(serial) == erased


async def test_it_waits_for_a_call_that_has_not_reached_the_engine_and_for_what_is_still_listed():
    stage = Stage()
    await stage.erased_at(1)
    late, current = (Call(stamp=Stamp("salt", "a", generation, "a")) for generation in "12")
    stage.pod.traffic.calls |= {late, current}
    assert await stage.erased_at(2) == 1
    stage.pod.traffic.calls.remove(late)
    assert await stage.erased_at(2) == 2
    assert [await stage.erased_at(3, leaving={"old"}), await stage.erased_at(3)] == [2, 3]
    assert [await stage.erased_at(4, prefixes_lag=True), await stage.erased_at(4)] == [3, 4]


async def test_a_pod_with_erasure_off_claims_none():
    stage = Stage()
    stage.pod.abilities.disabled = {ERASURE: "its hook is missing"}
    assert await stage.erased_at(1) is None
