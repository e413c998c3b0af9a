"""The checks that keep a pod, an adapter or a prefix out of service."""

from pathlib import Path
from unittest import mock

import pytest

from kvscope_runtime.contract.bundle import PublicPrefix
from kvscope_runtime.contract.engine import CacheStats
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.gate.lifecycle.selftest import prove_salting
from kvscope_runtime.gate.lifecycle.startup import wait_for_content
from kvscope_runtime.gate.sync import public
from kvscope_runtime.gate.sync.adapter_shapes import BaseShapes
from kvscope_runtime.gate.sync.adapters import Adapters
from kvscope_runtime.gate.sync.engine import EngineError
from kvscope_runtime.gate.sync.steward import Steward
from kvscope_runtime.gate.sync.store import StoreView
from kvscope_runtime.vllm_bridge.api_server import settings
from tests.support.content import version_of

NOWHERE = StoreView(Path("/nonexistent"), Path("/nonexistent"))


class Engine:
    """Reuses a prompt when `key` of its stamp has been seen."""

    max_model_len, generates, caches_prefixes = 4096, True, True

    def __init__(self, key=lambda stamp: stamp.salt, *, guarded=True):
        self.key, self.guarded = key, guarded
        self.seen, self.warmed, self.public, self.date = set(), [], (), 1

    async def compute(self, tokens, stamp):
        if stamp is None and self.guarded:
            raise EngineError("unstamped")
        if stamp and stamp.warms:
            self.warmed.append((stamp.warms, tokens[:-1]))
        key = stamp and self.key(stamp)
        reused = 32 * (key in self.seen)
        self.seen.add(key)
        return reused

    async def configure(self, policy):
        self.public = policy.public

    async def stats(self):
        states = {each.key: "pinned" if each.key in dict(self.warmed) else "cold" for each in self.public}
        return CacheStats(100, 32, {}, 0, states, 1.0, 0, {})

    async def render(self, prefix, *, user):
        return [self.date, *prefix.system.encode(), *user.encode(), 0]


@pytest.mark.parametrize(
    ("engine", "finding"),
    [
        (Engine(lambda stamp: "the salt is ignored"), "reused 32 tokens of another scope"),
        (Engine(lambda stamp: object()), "reused nothing in its own scope"),
        (Engine(guarded=False), "had not passed the gate"),
    ],
)
async def test_the_self_test_fails_an_engine_that_does_not_isolate(engine, finding):
    await prove_salting(Engine())
    with pytest.raises(Unfit, match=finding):
        await prove_salting(engine)


async def test_a_prefix_is_warmed_again_when_the_template_prints_a_new_date(bench, monkeypatch):
    monkeypatch.setattr(public, "RENDER_EVERY", 0)
    engine = Engine()
    bench.apply(public_prefixes=[PublicPrefix(name="p", system="hi")])
    adapters = Adapters(bench.pod, engine, store=NOWHERE, scratch=Path())
    steward = Steward(bench.pod, engine, adapters=adapters)
    for engine.date in (1, 1, 2):
        await steward.prepare()
    assert [tokens for _, tokens in engine.warmed] == [[1, *b"hi"], [2, *b"hi"]]
    assert [each.tokens for each in engine.public] == [(2, *b"hi")]


def test_files_that_are_not_the_identitys_are_refused():
    version = version_of({"model.safetensors": b"1"})
    other_files = version.model_copy(update={"model": version_of({"model.safetensors": b"2"}).model})
    with pytest.raises(Unfit, match="differ from its identity in: weights"):
        wait_for_content(mock.Mock(), NOWHERE, other_files)


@pytest.mark.parametrize("name", " ".join(settings.REFUSED_VARIABLES.values()).split())
def test_a_variable_that_would_undo_isolation_is_refused(name):
    settings.prepare_environment({name: "0"})
    with pytest.raises(Unfit, match=name):
        settings.prepare_environment({name: "1"})


BASE = {
    "language_model.model.layers.0.self_attn.q_proj.weight": (64, 32),
    "vision_tower.encoder.layers.0.self_attn.q_proj.weight": (16, 16),
}


def lora(module, down, up):
    name = f"base_model.model.model.language_model.{module}"
    return {f"{name}.lora_{half}.weight": shape for half, shape in (("A", down), ("B", up)) if shape}


@pytest.mark.parametrize(
    ("adapter", "cause"),
    [
        ({"weight": (1, 1)}, "no LoRA tensors"),
        (lora("layers.0.self_attn.q_proj", (8, 32), None), "no lora_B"),
        (lora("layers.0.self_attn.q_proj", None, (64, 8)), "no lora_A"),
        (lora("layers.0.self_attn.q_proj", (8, 32), (64, 4)), "same rank"),
        (lora("layers.0.self_attn.q_proj", (32, 32), (64, 32)), "rank is 32"),
        (lora("layers.0.self_attn.q_proj", (8, 32), (48, 8)), "base model's is"),
        (lora("layers.1.self_attn.q_proj", (8, 32), (64, 8)), "lacks"),
    ],
)
def test_an_adapter_that_does_not_fit_its_base_is_named(adapter, cause):
    with pytest.raises(EngineError, match=cause):
        BaseShapes(BASE, quantized=False).check(adapter, max_rank=16)


@pytest.mark.parametrize(
    ("adapter", "quantized"),
    [
        (lora("layers.0.self_attn.q_proj", (8, 32), (64, 8)), False),
        (lora("layers.0.self_attn.q_proj", (8, 64), (64, 8)), True),
        (lora("layers.0.mlp.experts", (256, 32), (64, 256)), False),
        (lora("lm_head", (8, 32), (1000, 8)), False),
    ],
    ids=["renamed outer parts", "packed base", "fused experts", "outside the layers"],
)
def test_what_the_base_cannot_contradict_is_left_to_vllm(adapter, quantized):
    assert BaseShapes(BASE, quantized=quantized).check(adapter, max_rank=16) is None
