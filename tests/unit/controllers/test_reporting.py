import asyncio
from collections import Counter

from kvscope.api.tenant import Tenant, TenantStatus
from kvscope.controllers.kube import ApiError
from kvscope.controllers.reporting import Reporter
from kvscope.plan.core.verdicts import ready, summarise, waiting

READY, WAITING = ready("Enforced", "done"), waiting("NotConfirmed", "not yet")


class Recorder:
    def __init__(self):
        self.written = []

    async def apply(self, manifest, *, subresource):
        self.written.append((manifest["metadata"]["name"], manifest["status"]["conditions"][0]["reason"]))


def status(resource, verdict):
    return TenantStatus(**summarise(resource, verdict, now=0))


def tenant(name, verdict=None):
    made = Tenant.model_validate({"metadata": {"name": name, "uid": name}})
    return made.model_copy(update={"status": status(made, verdict)}) if verdict else made


async def test_the_newest_status_goes_first_and_a_step_on_the_way_goes_last():
    kube = Recorder()
    reporter = Reporter(kube, turns=asyncio.Semaphore(1), backlog=lambda: False, wake=lambda: None)
    for resource, verdict in [
        (tenant("replaced"), WAITING),
        (tenant("done"), READY),
        (tenant("on-its-way"), WAITING),
        (tenant("no-longer-ready", READY), WAITING),
        (tenant("replaced"), READY),
    ]:
        reporter.report(resource, status(resource, verdict))
    await asyncio.sleep(0)
    assert kube.written == [
        ("replaced", "Enforced"),
        ("no-longer-ready", "NotConfirmed"),
        ("done", "Enforced"),
        ("on-its-way", "NotConfirmed"),
    ]


async def test_a_backlog_holds_back_only_steps_on_the_way_and_only_while_it_lasts():
    kube, turn = Recorder(), asyncio.Semaphore(1)
    reporter = Reporter(kube, turns=asyncio.Semaphore(1), backlog=turn.locked, wake=lambda: None)
    async with turn:
        for resource in tenant("replaced"), tenant("on-its-way"), tenant("no-longer-ready", READY):
            reporter.report(resource, status(resource, WAITING))
        await asyncio.sleep(0)
        reporter.report(tenant("replaced"), status(tenant("replaced"), READY))
        await asyncio.sleep(0)
        assert kube.written == [("no-longer-ready", "NotConfirmed"), ("replaced", "Enforced")]
    async with asyncio.timeout(10):
        while len(kube.written) < 3:
            await asyncio.sleep(0.05)
    assert kube.written[2:] == [("on-its-way", "NotConfirmed")]


async def test_statuses_that_cannot_be_written_hold_no_writer_and_end_with_their_objects(monkeypatch):
    monkeypatch.setattr("kvscope.controllers.reporting._FIRST_RETRY", 0.0)
    kube, tries = Recorder(), Counter()

    async def apply(manifest, *, subresource):
        tries[name := manifest["metadata"]["name"]] += 1
        if name != "alive":
            raise ApiError(404, "not found")

    kube.apply = apply
    reporter = Reporter(kube, turns=asyncio.Semaphore(8), backlog=lambda: False, wake=lambda: None)
    for name in ("alive", *map(str, range(20))):
        reporter.report(tenant(name), status(tenant(name), READY))
    while tries["0"] < 3:
        await asyncio.sleep(0)
    assert tries["alive"] == 1
    reporter.keep({"alive"})
    before = tries.total()
    for _ in range(20):
        await asyncio.sleep(0)
    assert tries.total() == before
