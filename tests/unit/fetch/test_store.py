import errno
import hashlib
import os
import shutil
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvscope.sandbox.hub import HubReply
from kvscope_runtime.contract.artifacts import FetchPlan
from kvscope_runtime.contract.files import damaged_files
from kvscope_runtime.contract.pod import artifact_dir
from kvscope_runtime.fetch import holds, web
from kvscope_runtime.fetch.fetcher import Fetcher
from kvscope_runtime.fetch.store import Store
from tests.support.models import tiny_adapter, tiny_model
from tests.support.sources import fails, fetched, file_requests, on_hub, stored
from tests.support.waiting import eventually

MODEL = tiny_model()
WEIGHTS = MODEL["model.safetensors"]
OTHER_WEIGHTS = tiny_model(1)["model.safetensors"]


@pytest.fixture
def model(hub):
    return on_hub(hub, "org/model", MODEL)


def serve_weights(hub, change):
    hub.intercept = lambda request, reply: change(reply) if request.path.endswith(".safetensors") else reply


def hold_and_fill(store, *downloads):
    store.hold({download.artifact.digest for download in downloads})
    for download in downloads:
        store.fill(download, stop=threading.Event())
    return store


def age_holds(root, seconds):
    for hold in root.glob("holds/*/*"):
        os.utime(hold, (hold.stat().st_mtime - seconds,) * 2)


@pytest.mark.parametrize(
    "served",
    [WEIGHTS[:-1] + bytes([WEIGHTS[-1] ^ 1]), WEIGHTS[:1000], b"", WEIGHTS + b"x", OTHER_WEIGHTS],
    ids=["corrupt", "truncated", "empty", "longer", "swapped"],
)
def test_a_wrong_file_never_appears_in_the_store(hub, model, tmp_path, served):
    serve_weights(hub, lambda _: HubReply(body=served))
    with fails("ContentMismatch", "model.safetensors"):
        fetched(tmp_path, model.artifact)
    assert not artifact_dir(tmp_path, model.artifact.digest).exists()
    hub.intercept = None
    assert fetched(tmp_path, model.artifact) == MODEL


def test_a_connection_that_keeps_dropping_is_resumed(hub, model, tmp_path):
    serve_weights(hub, lambda reply: replace(reply, cut_after=len(WEIGHTS) // 4 + 1))
    assert fetched(tmp_path, model.artifact) == MODEL
    assert len(file_requests(hub, "model.safetensors")) == 4


def test_a_huge_file_is_fetched_in_ranges(hub, model, tmp_path, monkeypatch):
    monkeypatch.setattr(web, "_MAX_RANGE", len(WEIGHTS) // 3 + 1)
    assert fetched(tmp_path, model.artifact) == MODEL
    assert len(file_requests(hub, "model.safetensors")) == 3


@pytest.mark.parametrize(
    "earlier", [WEIGHTS[:70_000], b"junk" * 100, WEIGHTS + b"x"], ids=["good", "bad", "long"]
)
@pytest.mark.parametrize("ranges", [True, False])
def test_whatever_an_earlier_run_left_the_result_is_right(hub, model, tmp_path, earlier, ranges):
    partial = tmp_path / "partial" / artifact_dir(tmp_path, model.artifact.digest).name
    partial.mkdir(parents=True)
    (partial / "model.safetensors").write_bytes(earlier)
    (partial / "stranger.safetensors").write_bytes(b"x")
    serve_weights(hub, lambda reply: reply if ranges else HubReply(body=WEIGHTS))
    assert fetched(tmp_path, model.artifact) == MODEL


def test_a_download_whose_folder_was_deleted_under_it_is_not_published(hub, model, tmp_path):
    def delete_config(reply):
        eventually(lambda: [*tmp_path.glob(f"files/{hashlib.sha256(MODEL['config.json']).hexdigest()}")])
        next(tmp_path.glob("partial/*/config.json")).unlink()
        return reply

    serve_weights(hub, delete_config)
    with fails("StoreUnusable", "vanished"):
        fetched(tmp_path, model.artifact)
    assert not artifact_dir(tmp_path, model.artifact.digest).exists()


def test_a_new_pod_on_stored_content_reads_no_weights(hub, model, tmp_path, monkeypatch):
    hold_and_fill(Store(tmp_path, holder="chat-1"), model)
    hub.requests.clear()
    monkeypatch.setattr(hashlib, "file_digest", lambda *_: pytest.fail("a file was hashed"))
    assert hold_and_fill(Store(tmp_path, holder="chat-1"), model).has(model.artifact.digest)
    assert damaged_files(artifact_dir(tmp_path, model.artifact.digest), model.artifact.files) == []
    assert not hub.requests


@pytest.mark.parametrize(
    "damage",
    [
        lambda weights: weights.write_bytes(OTHER_WEIGHTS),
        lambda weights: os.truncate(weights, 10),
        lambda weights: weights.unlink(),
        lambda weights: weights.with_name("more.safetensors").write_bytes(b"x"),
    ],
    ids=["overwritten", "truncated", "deleted", "added"],
)
def test_damage_in_the_store_is_seen_and_repaired(hub, model, tmp_path, damage):
    fetched(tmp_path, model.artifact)
    folder = artifact_dir(tmp_path, model.artifact.digest)
    damage(folder / "model.safetensors")
    assert len(damaged_files(folder, model.artifact.files)) == 1
    hub.requests.clear()
    assert fetched(tmp_path, model.artifact) == MODEL
    assert not file_requests(hub, "config.json")


def test_a_copy_that_lost_its_timestamps_is_hashed_and_kept(hub, model, tmp_path):
    fetched(tmp_path / "a", model.artifact)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    hub.requests.clear()
    assert fetched(tmp_path / "b", model.artifact) == MODEL
    assert not hub.requests


def test_a_new_config_does_not_fetch_the_weights_again(hub, model, tmp_path):
    edited = on_hub(hub, "org/model", {"config.json": b"{}"})
    store = hold_and_fill(Store(tmp_path, holder="chat"), model, edited)
    assert len(file_requests(hub, "model.safetensors")) == 1
    store.hold({edited.artifact.digest})
    store.prune()
    assert stored(tmp_path, edited.artifact) == MODEL | {"config.json": b"{}"}
    store.hold(())
    store.prune()
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) == 0


def test_a_volume_without_hard_links_works(model, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "link", refuse)
    assert fetched(tmp_path, model.artifact) == MODEL


def test_pruning_spares_other_holders_until_they_are_gone(hub, model, tmp_path):
    theirs = on_hub(hub, "org/other", tiny_model(1))
    hold_and_fill(Store(tmp_path, holder="other/1"), theirs)
    ours = hold_and_fill(Store(tmp_path, holder="chat-1"), model)
    age_holds(tmp_path, holds.IDLE_FOR - 600)
    hold_and_fill(ours, model).prune()
    assert ours.has(theirs.artifact.digest)
    age_holds(tmp_path, 1200)
    hold_and_fill(ours, model).prune()
    assert not ours.has(theirs.artifact.digest)
    assert stored(tmp_path, model.artifact) == MODEL
    assert len(list(tmp_path.glob("holds/*/*"))) == 1


def test_a_pod_of_the_same_version_keeps_its_adapter_while_it_lives(hub, model, tmp_path):
    old = on_hub(hub, "org/adapter", tiny_adapter(), role="adapter")
    hold_and_fill(Store(tmp_path, holder="chat-1"), model, old)
    ahead = hold_and_fill(Store(tmp_path, holder="chat-1"), model)
    ahead.prune()
    assert ahead.has(old.artifact.digest)
    age_holds(tmp_path, holds.FRESH_FOR + 60)
    hold_and_fill(ahead, model).prune()
    assert not ahead.has(old.artifact.digest)


def test_a_full_store_gives_up_idle_content_but_not_live_content(hub, model, tmp_path, monkeypatch):
    theirs = on_hub(hub, "org/other", tiny_model(1))
    other = hold_and_fill(Store(tmp_path, holder="other"), theirs)
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda _: SimpleNamespace(free=0 if other.has(theirs.artifact.digest) else 1 << 30),
    )
    with fails("StoreFull", "larger volume"):
        hold_and_fill(Store(tmp_path, holder="chat"), model)
    age_holds(tmp_path, holds.FRESH_FOR + 60)
    assert hold_and_fill(Store(tmp_path, holder="chat"), model).has(model.artifact.digest)


def test_a_store_that_cannot_be_written_is_named(model, tmp_path):
    (tmp_path / "locks").write_bytes(b"")
    with fails("StoreUnusable", "must be writable"):
        fetched(tmp_path, model.artifact)


def test_dropped_content_stays_for_the_grace_and_deleted_content_returns(hub, model, tmp_path):
    old = on_hub(hub, "org/adapter", tiny_adapter(), role="adapter")
    store, now = Store(tmp_path, holder=None), time.monotonic()
    fetcher = Fetcher(store, tmp_path / "state", clock=lambda: now)
    fetcher.apply(FetchPlan(serial=1, downloads=(model, old)))
    eventually(lambda: store.has(old.artifact.digest) and store.has(model.artifact.digest))
    fetcher.apply(FetchPlan(serial=2, downloads=(model,), keep_dropped=300))
    now += 299
    fetcher.tick()
    store.prune()
    assert store.has(old.artifact.digest)

    def settled():
        nonlocal now
        now += holds.HEARTBEAT
        fetcher.tick()
        return store.has(model.artifact.digest) and not store.has(old.artifact.digest)

    shutil.rmtree(artifact_dir(tmp_path, model.artifact.digest))
    eventually(settled)
