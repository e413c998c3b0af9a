"""One live engine in two pipeline stages, each in a pod of its own. The last test ends it."""

import json
import shutil

import numpy as np
import pytest

from kvscope.sandbox.weights import random_matrix, safetensors
from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.contract.pod import READY_PATH, artifact_dir
from tests.support import bundles, kv_probe
from tests.support.engine import LORA, cached, is_computed_from, text
from tests.support.group import EngineGroup
from tests.support.models import CONFIG, tiny_adapter
from tests.support.waiting import eventually

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    flags = {"pipeline-parallel-size": 2} | LORA | kv_probe.FLAGS
    with EngineGroup(tmp_path_factory.mktemp("group"), flags=flags) as group:
        yield group


def test_it_hits_in_a_scope_and_not_across_with_every_feature_on(group):
    system = text(100)
    report = group.apply(**bundles.private("a", "b"), public_prefixes=[PublicPrefix(name="p", system=system)])
    assert (report.disabled, report.missing_hooks) == ({}, ())
    prompt = text(257)
    answers = [group.complete(tenant, prompt, logprobs=0, max_tokens=4) for tenant in "aab"]
    assert [*map(cached, answers)] == [0, 256, 0]
    assert all(is_computed_from(answer, prompt) for answer in answers)
    assert cached(group.chat("b", "hello", system=system)) >= 96
    assert group.worker.metric("kvscope_group_pod_ready", role="worker", leader="chat-0") == 1
    assert "kvscope_engine_info" not in group.worker.admin.get("/metrics").text


def test_a_retired_tenants_bytes_are_overwritten_in_every_stage(group):
    def stages():
        return [np.frombuffer(kv_probe.kv_bytes(pod), np.uint32) for pod in (group, group.worker)]

    def written():
        pairs = zip(stages(), start, strict=True)
        return [np.count_nonzero((now != 0) & (now != before)) for now, before in pairs]

    def replace_tenant():
        group.apply(**bundles.private("a"))
        eventually(lambda: group.report().erased == group.bundle.serial)

    replace_tenant()
    start = stages()
    group.complete("a", text(127))
    assert written() == [pytest.approx(127 * 128, abs=128)] * 2
    replace_tenant()
    assert written() == [0, 0]


def test_an_adapter_waits_for_the_worker_pods_own_verified_copy(group):
    tenants, files, prompt = bundles.private("a"), tiny_adapter(1), text(65)
    digest = group.add_content(files, everywhere=False)
    group.write_bundle(**tenants, adapters=[bundles.adapter("tuned", digest)])
    eventually(lambda: "In worker pod chat-0-1: Waiting" in group.report().adapters[digest].message)
    assert group.complete("a", prompt, model="tuned").status_code == 503

    group.worker.add_content(files)
    eventually(lambda: group.report().adapters[digest].state == "ready")
    for pod in (group, group.worker):
        shutil.rmtree(artifact_dir(pod.store, digest))
    answers = [group.complete("a", prompt, model="tuned", logprobs=0, max_tokens=4) for _ in range(2)]
    assert [*map(cached, answers)] == [0, 64]
    assert all(is_computed_from(answer, prompt, files) for answer in answers)

    other = group.add_content(tiny_adapter(2), everywhere=False)
    forged = artifact_dir(group.worker.store, group.worker.add_content(tiny_adapter(3)))
    forged.rename(artifact_dir(group.worker.store, other))
    progress = group.apply(**tenants, adapters=[bundles.adapter("other", other)]).adapters[other]
    assert progress.state == "failed"
    assert progress.message.startswith("In worker pod chat-0-1: The stored files differ")
    eventually(lambda: not any((group.worker.folder / "kvscope-adapters").iterdir()))


@pytest.mark.parametrize(("layer", "state"), [(0, "ready"), (1, "ready"), (2, "failed")])
def test_an_adapter_must_reach_a_layer_in_some_stage(group, layer, state):
    rng, size = np.random.default_rng(layer), CONFIG["hidden_size"]
    name = f"base_model.model.model.layers.{layer}.self_attn.q_proj"
    files = tiny_adapter()
    rank = json.loads(files["adapter_config.json"])["r"]
    halves = {"A": (rank, size), "B": (size, rank)}
    files[WEIGHTS] = safetensors(
        {f"{name}.lora_{h}.weight": random_matrix(rng, *s) for h, s in halves.items()}
    )
    digest = group.add_content(files)
    progress = group.apply(**bundles.private("a"), adapters=[bundles.adapter("one", digest)]).adapters[digest]
    assert progress.state == state, progress.message
    assert ("would not be applied" in progress.message) == (state == "failed")


def test_a_worker_pod_that_is_told_to_stop_drains_its_group(group):
    group.apply(**bundles.private("a"))
    with group.stream("a", text(40), max_tokens=300) as stream:
        group.worker.process.popen.terminate()
        eventually(
            lambda: group.admin.get(READY_PATH).is_error and group.worker.admin.get(READY_PATH).is_error
        )
        assert group.complete("a", text(40)).is_success, "a Service takes a while to notice"
        chunks = [json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")]
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert [pod.process.popen.wait(120) for pod in (group, group.worker)] == [0, 0]
