"""Tiers on a live engine. Each answer is compared with the tiny model's own, computed without vLLM."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import numpy as np
import pytest

from kvscope_runtime.contract.bundle import Budget, PublicPrefix
from tests.support import bundles, kv_probe
from tests.support.engine import BLOCK, LORA, cached, is_computed_from, reason, text
from tests.support.models import tiny_adapter
from tests.support.small_disk import small_disk
from tests.support.tiered_pod import FROM_DISK, FROM_MEMORY, TieredPod
from tests.support.waiting import eventually

BLOCKS = 4
WHOLE = BLOCKS * BLOCK
FLAGS = LORA | kv_probe.FLAGS | {"kv-cache-memory-bytes": 1 << 20, "max-model-len": 512}
SIZES = {"memory": 4 << 20, "disk": 8 << 20}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with TieredPod(tmp_path_factory.mktemp("pod"), flags=FLAGS, **SIZES) as pod:
        yield pod


@pytest.fixture
def pod(engine):
    assert not engine.apply(**bundles.private("a", "b")).disabled
    assert not engine.files()
    yield engine
    assert engine.process.popen.returncode or engine.metric("kvscope_owner_mismatches_total") == 0


def ask(pod, tenant, prompt, *, adapter=None, **options):
    """The tokens reused, and those from memory and from disk, of an answer that is right."""
    response = pod.complete(tenant, prompt, logprobs=0, max_tokens=3, **options)
    reused = cached(response)
    assert is_computed_from(response, prompt, adapter)
    return reused, *pod.served(response)


def stored(pod, tenant, **options):
    """A new prompt, and its files."""
    before, prompt = pod.files(), text(WHOLE + 5)
    assert ask(pod, tenant, prompt, **options) == (0, 0, 0)
    eventually(lambda: len(pod.files() - before) == BLOCKS)
    return prompt, sorted(pod.files() - before, key=lambda path: -path.stat().st_mtime)


def flood(pod, tenant, *, times):
    for _ in range(times):
        cached(pod.complete(tenant, text(480)))


def has_state(pod):
    return np.frombuffer(kv_probe.kv_bytes(pod), np.uint32)


def test_a_prompt_comes_back_from_each_tier_as_it_is_pushed_out_and_for_its_owner_only(pod):
    prompt, _ = stored(pod, "a")
    assert ask(pod, "a", prompt) == (WHOLE, 0, 0)
    flood(pod, "b", times=3)
    assert ask(pod, "a", prompt) == (WHOLE, WHOLE, 0)
    flood(pod, "b", times=10)
    assert ask(pod, "a", prompt) == (WHOLE, 0, WHOLE)
    assert ask(pod, "b", prompt, headers=FROM_DISK) == (0, 0, 0)
    assert ask(pod, "a", prompt, cache_salt="narrower", headers=FROM_DISK) == (0, 0, 0)
    for tier in ("memory", "disk"):
        assert pod.metric("kvscope_tier_reused_tokens_total", tenant="a", tier=tier) >= WHOLE
        eventually(lambda tier=tier: pod.metric("kvscope_tier_scope_blocks", scope="tenant/b", tier=tier))
    assert pod.report().tier_blocks == {"memory": 128, "disk": 227}


def test_an_adapters_state_and_what_follows_a_public_prefix_come_back_too(pod):
    weights, system = tiny_adapter(7), text(100)
    adapters = [bundles.adapter("tuned", pod.add_content(weights))]
    pod.apply(**pod.same_scopes(), adapters=adapters)
    prompt, files = stored(pod, "a", model="tuned", adapter=weights)
    assert ask(pod, "a", prompt, model="tuned", adapter=weights, headers=FROM_DISK) == (WHOLE, 0, WHOLE)

    pod.apply(**pod.same_scopes(), adapters=adapters, public_prefixes=[PublicPrefix(name="p", system=system)])
    question, options = text(WHOLE - 16), {"system": system, "logprobs": True}
    first = pod.chat("b", question, **options)
    eventually(lambda: len(pod.files()) == 2 * BLOCKS)
    again = pod.chat("b", question, headers=FROM_DISK, **options)
    assert (cached(first), cached(again), pod.served(again)) == (96, 96 + WHOLE, (0, WHOLE))
    scores = [each.json()["choices"][0]["logprobs"]["content"][0]["logprob"] for each in (first, again)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)

    pod.apply(**pod.same_scopes())
    assert pod.files() and pod.files().isdisjoint(files)


def test_no_store_and_max_tier_keep_state_out(pod):
    scopes = {f"tenant/{tier}": bundles.scope(budget=Budget(max_tier=tier)) for tier in ("Device", "Memory")}
    tenants = {name[7:]: bundles.tenant(name[7:], name) for name in scopes}
    pod.apply(**bundles.merged(pod.same_scopes(), {"scopes": scopes, "tenants": tenants}))
    prompt = text(WHOLE + 5)
    for tenant in tenants:
        ask(pod, tenant, prompt)
    ask(pod, "a", prompt, headers={"Cache-Control": "no-store"})
    _, files = stored(pod, "b")
    assert pod.files() == set(files)
    assert ask(pod, "a", prompt, headers=FROM_MEMORY) == (0, 0, 0)
    assert [ask(pod, "Device", prompt, headers=each) for each in (None, FROM_MEMORY)] == [
        (WHOLE, 0, 0),
        (0, 0, 0),
    ]
    assert ask(pod, "Memory", prompt, headers=FROM_MEMORY) == (WHOLE, WHOLE, 0)
    assert ask(pod, "Memory", prompt, headers=FROM_DISK) == (0, 0, 0)


def test_the_disk_holds_no_token_salt_name_or_plain_byte(pod):
    before = has_state(pod)
    prompt, files = stored(pod, "a")
    state = (after := has_state(pod))[after != before].tobytes()
    everything = b"".join(bytes(path.relative_to(pod.disk)) + path.read_bytes() for path in files)
    pieces = {everything[at : at + 8] for at in range(len(everything))}
    assert len(state) > len(everything) > WHOLE * 1024
    assert pieces.isdisjoint(state[at : at + 8] for at in range(0, len(state) - 8, 4))
    scope = pod.bundle.scopes["tenant/a"]
    tokens = [np.frombuffer(prompt[:8].encode(), np.uint8).astype(kind).tobytes() for kind in ("i4", "i8")]
    for secret in (prompt.encode(), *tokens, scope.secret.encode(), scope.epoch.encode(), b"tenant/a"):
        assert secret[:8] not in pieces


@pytest.mark.parametrize("damage", ["truncated", "altered", "swapped", "reordered", "missing"])
def test_a_bad_file_is_a_miss_from_there_on_and_is_written_anew(pod, damage):
    (prompt, ours), (_, theirs) = stored(pod, "a"), stored(pod, "b")
    data, failures = ours[1].read_bytes(), pod.metric("kvscope_disk_failures_total")
    if damage == "missing":
        ours[1].unlink()
    else:
        others = {"swapped": theirs[1].read_bytes(), "reordered": ours[2].read_bytes()}
        altered = data[:900] + bytes([data[900] ^ 1]) + data[901:]
        ours[1].write_bytes((others | {"truncated": data[:-1], "altered": altered})[damage])
    assert ask(pod, "a", prompt, headers=FROM_DISK) == (BLOCK, 0, BLOCK)
    eventually(lambda: pod.metric("kvscope_disk_failures_total") == failures + 1)
    eventually(lambda: pod.files() >= set(ours))
    assert ask(pod, "a", prompt, headers=FROM_DISK) == (WHOLE, 0, WHOLE)


def test_a_disk_that_hangs_is_a_miss_and_holds_up_no_other_scope(pod):
    (prompt, ours), (other, _) = stored(pod, "a"), stored(pod, "b")
    ours[2].unlink()
    os.mkfifo(ours[2])
    try:
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(ask, pod, "a", prompt, headers=FROM_DISK)
            assert ask(pod, "b", other, headers=FROM_DISK) == (WHOLE, 0, WHOLE)
            assert waiting.result() == (2 * BLOCK, 0, 2 * BLOCK)
        eventually(lambda: pod.metric("kvscope_disk_failures_total", cause="slow"))
    finally:
        os.close(os.open(ours[2], os.O_WRONLY | os.O_NONBLOCK))
    pod.apply(**bundles.private("b"))


def test_a_rotation_erases_every_tier_and_a_copy_of_the_old_files_is_worthless(engine, tmp_path):
    engine.apply(**bundles.private("c", "d"))
    start, pod = has_state(engine), engine
    prompt, old = stored(pod, "c")
    copies = [path.read_bytes() for path in old]
    shutil.copytree(old[0].parent, tmp_path / "copy")
    assert ask(pod, "c", prompt, headers=FROM_DISK) == (WHOLE, 0, WHOLE)

    pod.apply(**bundles.private("c", "d"))
    now = has_state(pod)
    assert not pod.files() and not np.any((now != 0) & (now != start))
    shutil.copytree(tmp_path / "copy", old[0].parent)
    assert ask(pod, "c", prompt, headers=FROM_DISK) == (0, 0, 0)
    eventually(lambda: len(pod.files()) == 2 * BLOCKS)
    for path in pod.files() - set(old):
        path.write_bytes(copies[0])
    assert ask(pod, "c", prompt, headers=FROM_DISK) == (0, 0, 0)
    shutil.rmtree(old[0].parent, ignore_errors=True)


def test_idle_state_expires_and_is_erased_in_every_tier_of_an_idle_engine(pod):
    pod.apply(**bundles.merged(bundles.private("e", budget=Budget(max_idle=5)), pod.same_scopes()))
    kept, files = stored(pod, "b")
    start = has_state(pod)
    prompt, _ = stored(pod, "e")
    assert ask(pod, "e", prompt)[0] == WHOLE
    eventually(
        lambda: pod.files() == set(files) and not np.any(((now := has_state(pod)) != 0) & (now != start))
    )
    response = pod.complete("e", prompt)
    assert (cached(response), reason(response)) == (0, "expired")
    assert ask(pod, "b", kept, headers=FROM_MEMORY) == (WHOLE, WHOLE, 0)


def test_after_a_kill_during_writes_a_new_pod_starts_warm_and_a_full_disk_changes_no_answer(pod, tmp_path):
    """It ends the shared engine, and so comes last."""
    (prompt, _), sent, scopes = stored(pod, "a"), [], pod.same_scopes()

    def keep_writing():
        with suppress(httpx2.TransportError):
            while len(sent) < 12:
                sent.append(text(300))
                pod.complete("b", sent[-1])

    with ThreadPoolExecutor() as threads:
        writing = threads.submit(keep_writing)
        while len(pod.files()) < 5 * BLOCKS and not writing.done():
            time.sleep(0.001)
        pod.process.stop()

    under = small_disk(tmp_path / "claim", size="6m")
    with TieredPod(
        tmp_path / "pod", flags=FLAGS, claim=tmp_path / "claim", under=under, **SIZES, **scopes
    ) as new:
        shutil.copytree(pod.disk, new.disk, dirs_exist_ok=True)
        assert ask(new, "a", prompt) == (WHOLE, 0, WHOLE)
        assert sum(ask(new, "b", each)[2] for each in sent) >= 2 * WHOLE
        if not under:
            pytest.skip("this machine does not let a user mount a file system, so none was filled")
        with pytest.raises(OSError, match="No space"):
            (new.disk / "ballast").write_bytes(bytes(7 << 20))
        for _ in range(4):
            ask(new, "a", late := text(300))
        assert ask(new, "a", late, headers=FROM_MEMORY) == (288, 288, 0)
        ask(new, "a", late, headers=FROM_DISK)
        (new.disk / "ballast").unlink()
        eventually(lambda: ask(new, "a", late, headers=FROM_DISK) == (288, 0, 288), timeout=60)
