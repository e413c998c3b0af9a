"""A store without room: the cause is reported, nothing partial is published, and room is all it takes."""

import errno
import os
import resource
from pathlib import Path

import pytest

from kvscope_runtime.fetch import holds
from kvscope_runtime.fetch.store import Store
from tests.support.models import tiny_model
from tests.support.small_disk import with_small_disk
from tests.support.sources import FetcherPod, on_hub, stored
from tests.support.waiting import eventually

MODEL = tiny_model()


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_disk_that_is_full(hub, tmp_path, when):
    fetcher, model = FetcherPod(tmp_path, holder="chat"), on_hub(hub, "org/model", MODEL)
    fetcher.env["PATH"] = os.environ["PATH"]
    fetcher.plan()
    with fetcher.start(under=with_small_disk(fetcher.store)) as process:
        eventually(lambda: "following plan" in process.log.read_text())
        fetcher.store = Path(f"/proc/{process.popen.pid}/root{fetcher.store}")
        ballast = fetcher.store / "ballast"

        def fill_up():
            hub.intercept = None
            with pytest.raises(OSError, match="No space"):
                ballast.write_bytes(bytes(5 << 20))

        if when == "before":
            fill_up()
        else:
            hub.intercept = lambda request, reply: (
                request.path.endswith(".safetensors") and fill_up(),
                reply,
            )[1]
        fetcher.plan(model)
        assert eventually(lambda: fetcher.failure(model)).reason == "StoreFull"
        assert not fetcher.has(model)
        ballast.unlink()
        eventually(lambda: fetcher.has(model) and not fetcher.failure(model))
        assert stored(fetcher.store, model.artifact) == MODEL


def test_a_write_that_fails_midway(hub, tmp_path):
    """Needs no mount, so it runs everywhere."""
    fetcher, model = FetcherPod(tmp_path), on_hub(hub, "org/model", MODEL)
    with fetcher.start() as process:
        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (500_000, hard))
        fetcher.plan(model)
        assert eventually(lambda: fetcher.failure(model)).reason == "StoreFull"
        assert not fetcher.has(model)
        resource.prlimit(process.popen.pid, resource.RLIMIT_FSIZE, (hard, hard))
        eventually(lambda: fetcher.has(model) and not fetcher.failure(model))
    assert stored(fetcher.store, model.artifact) == MODEL


def test_a_hold_that_cannot_be_rewritten_does_not_lapse(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    live = Store(tmp_path, holder="chat")
    live.hold({"sha256:ab"})
    (tmp_path / "artifacts/ab").mkdir(parents=True)
    os.utime(next(tmp_path.glob("holds/*/*")), (1, 1))
    monkeypatch.setattr(holds, "write_atomically", full)
    with pytest.raises(OSError, match="No space"):
        live.hold({"sha256:ab"})
    Store(tmp_path, holder="other").prune(keep_idle=False)
    assert live.has("sha256:ab")
