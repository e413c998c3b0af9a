"""Rehearsals on vLLM's own models and LoRA layers, which are built here but never run."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from vllm import distributed
from vllm.config import LoRAConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform

from kvscope_runtime.gate.sync.adapter_reach import REHEARSALS, check_reach
from kvscope_runtime.gate.sync.engine import EngineError
from kvscope_runtime.vllm_bridge.api_server import tensors
from kvscope_runtime.vllm_bridge.compat.patches import DoesNotFit, Patches
from kvscope_runtime.vllm_bridge.worker.rehearsal import Rehearser
from tests.support.models import CONFIG, tiny_model, write_files

HIDDEN, INNER, VOCABULARY, RANK, EXPERTS = 128, 256, 300, 4, 2
TOKENS = CONFIG["vocab_size"]
HAS_EMBEDDING_FLAG = "enable_embedding_modules" in LoRAConfig.__dataclass_fields__
EMBEDDINGS = {"enable_embedding_modules": True} if HAS_EMBEDDING_FLAG else {}
MOE_METHOD = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method"
MOE = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_local_experts": EXPERTS}
FUSED_MOE = MOE | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "head_dim": 64,
    "num_experts_per_tok": 2,
}
GATED_DELTA = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 64),
}
VISION = {
    "architectures": ["LlavaForConditionalGeneration"],
    "model_type": "llava",
    "text_config": CONFIG,
    "projector_hidden_act": "relu",
    "vision_config": {
        "model_type": "clip_vision_model",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
        "image_size": 28,
        "patch_size": 14,
        "hidden_act": "relu",
    },
}


def pair(module, rows, columns, *, rank=RANK, prefix="base_model.model."):
    name = prefix + module
    return {
        f"{name}.lora_A.weight": torch.ones(rank, columns),
        f"{name}.lora_B.weight": torch.ones(rows, rank),
    }


def dense(outer="model.", layers=(0, 1), **options):
    shapes = {"self_attn.q_proj": (HIDDEN, HIDDEN), "self_attn.v_proj": (64, HIDDEN)}
    shapes |= {"mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
    pairs = (pair(f"{outer}layers.{n}.{m}", *shape, **options) for n in layers for m, shape in shapes.items())
    return {name: tensor for each in pairs for name, tensor in each.items()}


def without_kernels(layer, runner):
    """The CPU has none for the experts' adapters. Their buffers and their loading are vLLM's own."""
    torch.nn.Module.__init__(layer)
    layer.base_layer, layer.moe_config, layer.device = runner, runner.moe_config, torch.device("cpu")
    layer.tp_size, layer.tp_rank, layer._w13_slices, layer.enable_moe_shared_loras = 1, 0, 2, False
    layer.n_slices = 3 * EXPERTS


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Gives the workers of an engine, each as its rank would build it."""

    def worker(config, **place):
        tp, pp = distributed.get_tp_group(), distributed.get_pp_group()
        group = pp if "stage" in place else tp
        rank = next(iter(place.values()), 0)
        ranks = {"rank": rank} | ({"world_size": 2, "rank_in_group": rank, "ranks": [0, 1]} if place else {})
        config.compilation_config.static_forward_context.clear()
        with (
            mock.patch.multiple(group, **ranks),
            mock.patch.object(FusedMoEWithLoRA, "__init__", without_kernels),
            mock.patch.object(FusedMoEWithLoRA, "set_mapping"),
            mock.patch(f"{MOE_METHOD}.select_unquantized_moe_backend", return_value=(mock.Mock(), None)),
            set_current_vllm_config(config),
        ):
            model = initialize_model(config)
            loader = LRUCacheWorkerLoRAManager(config, torch.device("cpu"), model.embedding_modules)
            loader.create_lora_manager(model, config)
        runner = SimpleNamespace(lora_manager=loader)
        patches = Patches(runner=runner)
        runner.rehearser = Rehearser(runner, patches)
        runner.rehearser.prove()
        assert patches.missing(()) == []
        return runner

    def build(model=None, *, split=None, **lora):
        folder = write_files(tmp_path_factory.mktemp("model"), tiny_model(vocab_size=VOCABULARY))
        (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": VOCABULARY} | (model or {})))
        with (
            mock.patch.object(type(current_platform), "check_and_update_config"),
            mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()),
        ):
            config = VllmConfig(
                model_config=ModelConfig(model=str(folder), max_model_len=64, enforce_eager=True),
                lora_config=LoRAConfig(max_lora_rank=8, **lora),
            )
        with set_current_vllm_config(config):
            if not torch.distributed.is_initialized():
                distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
            distributed.destroy_model_parallel()
            distributed.initialize_model_parallel()
        workers = [worker(config, **{split: rank}) for rank in (0, 1)] if split else [worker(config)]
        return SimpleNamespace(workers=workers, base=folder)

    yield build
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture(scope="module", params=[None, "shard", "stage"])
def llama(request, engine):
    return engine(split=request.param, **EMBEDDINGS)


@pytest.fixture
def refusal(tmp_path):
    """What a pod would say. If that is nothing, vLLM's real load must go through."""

    def judge(built, weights, **settings):
        settings = {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": []} | settings
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
        save_file(weights, file := tmp_path / "adapter_model.safetensors")
        seen = (each.rehearser.rehearse(str(tmp_path), tokens=TOKENS) for each in built.workers)
        try:
            check_reach(
                tensors.peaks(file),
                [REHEARSALS.validate_json(REHEARSALS.dump_json(each)) for each in seen],
                repeats_base=lambda name: tensors.repeats_base(file, name, base=built.base),
            )
        except EngineError as error:
            return str(error)
        for each in built.workers:
            each.lora_manager.remove_all_adapters()
            assert each.lora_manager.add_adapter(LoRARequest("real", 1, str(tmp_path)))
        return ""

    return judge


def state(built):
    """What each buffer holds, and each manager's adapters and slots."""
    managers = [each.lora_manager._adapter_manager for each in built.workers]
    layers = [layer for manager in managers for layer in manager.modules.values()]
    sums = [float(each.sum()) for layer in layers for each in (*layer.lora_a_stacked, *layer.lora_b_stacked)]
    return sums, [(manager.list_adapters(), [*manager.lora_index_to_id]) for manager in managers]


def embedding(tokens):
    name = "base_model.model.model.embed_tokens.lora_embedding_"
    return {f"{name}A": torch.ones(RANK, tokens), f"{name}B": torch.ones(HIDDEN, RANK)}


WHOLE = {
    "plain": dense(),
    "embeddings": dense() | embedding(VOCABULARY) | pair("lm_head", VOCABULARY, HIDDEN),
    "a head without the padding": pair("lm_head", TOKENS, HIDDEN),
    "an untrained stray": dense() | {name: 0 * each for name, each in dense(layers=[2]).items()},
}
Q = "model.layers.1.self_attn.q_proj"
DOWN = "model.layers.1.mlp.down_proj"
LOST = {
    "compiled": (dense("_orig_mod.model."), "16 of its 16", "the nearest is model.layers.0.mlp.down_proj"),
    "deeper": (dense(layers=range(3)), "8 of its 24", "no layer model.layers.2"),
    "fewer outputs": (dense() | pair(Q, 96, HIDDEN), "1 of its 16", f"{Q}.lora_B.weight: The shape"),
    "more outputs": (dense() | pair(Q, 160, HIDDEN), "1 of its 16", f"{Q}.lora_B.weight: The shape"),
    "fewer inputs": (dense() | pair(DOWN, HIDDEN, 192), "1 of its 16", f"{DOWN}.lora_A.weight: The shape"),
    "more inputs": (dense() | pair(DOWN, HIDDEN, 320), "1 of its 16", f"{DOWN}.lora_A.weight: The shape"),
    "short head": (pair("lm_head", TOKENS - 1, HIDDEN), "1 of its 2", "lm_head.lora_B.weight: The shape"),
    "long head": (pair("lm_head", VOCABULARY + 1, HIDDEN), "1 of its 2", "lm_head.lora_B.weight: The shape"),
    "narrow head": (pair("lm_head", VOCABULARY, 64), "1 of its 2", "lm_head.lora_A.weight: The shape"),
    "other family": (pair("transformer.h.0.attn.c_attn", 384, HIDDEN), "vLLM cannot load it", "c_attn"),
    "bias": (dense() | {f"{Q}.lora_B.bias": torch.ones(HIDDEN)}, "vLLM cannot load it", "lora_B.bias"),
    "magnitude": (dense() | {f"{Q}.lora_magnitude_vector": torch.ones(HIDDEN)}, "vLLM cannot", "magnitude"),
    "saved module": (dense() | {"model.norm.weight": torch.ones(HIDDEN)}, "vLLM cannot", "model.norm"),
}


@pytest.mark.parametrize("case", WHOLE)
def test_an_adapter_that_is_applied_whole_loads(llama, refusal, case):
    assert refusal(llama, WHOLE[case]) == ""


@pytest.mark.parametrize("case", LOST)
def test_any_other_is_refused_with_the_tensors_and_the_engine_is_as_it_was(llama, refusal, case):
    weights, opening, words = LOST[case]
    assert refusal(llama, dense()) == ""
    before = state(llama)
    message = refusal(llama, weights)
    assert message.startswith(opening)
    assert words in message
    assert any(before[0])
    assert state(llama) == before


@pytest.mark.parametrize("prefix", ["base_model.model.", ""])
@pytest.mark.parametrize("outer", ["model.", "", "model.language_model.", "language_model.model."])
def test_a_naming_passes_exactly_if_this_release_fills_the_layers_from_it(
    llama, refusal, tmp_path, prefix, outer
):
    refusal(llama, dense())
    filled = state(llama)[0]
    message = refusal(llama, dense(outer, prefix=prefix))
    for each in llama.workers:
        each.lora_manager.add_adapter(LoRARequest("unchecked", 1, str(tmp_path), load_inplace=True))
    assert (message == "") if state(llama)[0] == filled else message.startswith("16 of its 16")


def test_a_saved_embedding_must_be_the_models_own(llama, refusal):
    with tensors.safe_open(llama.base / "model.safetensors", framework="pt") as file:
        saved = file.get_tensor("model.embed_tokens.weight").bfloat16()
    weights = embedding(VOCABULARY) | {"base_model.model.model.embed_tokens.base_layer.weight": saved}
    assert refusal(llama, weights) == ""
    saved[-1] += 1
    assert "embed_tokens.base_layer.weight: vLLM skips" in refusal(llama, weights)


def test_layers_that_flags_leave_out_are_named_with_the_flag(engine, refusal):
    assert "--lora-target-modules leaves model.layers.0.mlp" in refusal(
        engine(target_modules=["q_proj"]), dense()
    )
    message = refusal(engine(), WHOLE["embeddings"])
    assert ("Add --enable-lora-embedding-modules" in message) if HAS_EMBEDDING_FLAG else message == ""


def test_a_multimodal_models_names_are_mapped_and_its_tower_is_off(engine, refusal):
    llava, text = engine(VISION), dense("model.language_model.")
    assert refusal(llava, text) == refusal(llava, dense("language_model.model.")) == ""
    assert "16 of its 16" in refusal(llava, dense("model.model.language_model."))
    tower = pair("model.vision_tower.vision_model.encoder.layers.0.self_attn.q_proj", 64, 64)
    assert "--enable-tower-connector-lora" in refusal(llava, text | tower)


def test_a_classifiers_saved_head_is_applied_and_has_no_place_on_another_model(engine, refusal):
    weights = dense() | {"base_model.model.score.weight": torch.ones(2, HIDDEN)}
    classifier = engine({"architectures": ["LlamaForSequenceClassification"], "num_labels": 2})
    assert refusal(classifier, weights, modules_to_save=["score"]) == ""
    assert "score" in refusal(engine(), weights, modules_to_save=["score"])


def test_a_tensor_that_spans_several_slices_of_a_layer_is_applied(engine, refusal):
    qwen, name = engine(GATED_DELTA), "model.layers.0.linear_attn.in_proj"
    weights = pair(f"{name}_qkv", 384, HIDDEN) | pair(f"{name}_z", 128, HIDDEN) | pair(f"{name}_b", 2, HIDDEN)
    assert refusal(qwen, weights) == ""
    assert "layers.1.linear_attn" in refusal(qwen, pair(name.replace("0", "1") + "_b", 2, HIDDEN))


def test_experts_are_followed_through_their_stacks(engine, refusal):
    def experts(layer, inner=INNER):
        shapes = {"w1": (inner, HIDDEN), "w2": (HIDDEN, inner), "w3": (inner, HIDDEN)}
        name = f"model.layers.{layer}.block_sparse_moe.experts"
        pairs = (pair(f"{name}.{n}.{w}", *shape) for n in range(EXPERTS) for w, shape in shapes.items())
        return {name: tensor for each in pairs for name, tensor in each.items()}

    mixtral = engine(MOE)
    assert refusal(mixtral, experts(0) | experts(1)) == ""
    assert refusal(mixtral, experts(0) | experts(2)).startswith("12 of its 24")
    assert refusal(mixtral, experts(0) | experts(1, inner=64)).startswith("6 of its 24")


def test_fused_experts_are_followed_through_their_split(engine, refusal):
    def experts(inner):
        name, rank = "model.layers.0.mlp.experts", RANK * EXPERTS
        return pair(f"{name}.base_layer", 2 * inner, HIDDEN, rank=rank) | pair(name, HIDDEN, inner, rank=rank)

    gpt_oss = engine(FUSED_MOE)
    assert refusal(gpt_oss, experts(INNER)) == ""
    assert refusal(gpt_oss, experts(64)).startswith("2 of its 4")
    only_gate_and_up = {name: each for name, each in experts(INNER).items() if "base_layer" in name}
    assert refusal(gpt_oss, only_gate_and_up | pair(Q, HIDDEN, HIDDEN)).startswith("2 of its 4")


def test_a_vllm_that_fills_its_layers_in_another_way_fails_the_self_test(engine):
    (worker,) = engine().workers
    manager = type(worker.lora_manager._adapter_manager)
    with mock.patch.object(manager, "activate_adapter"), pytest.raises(DoesNotFit, match="`rehearsal`"):
        worker.rehearser.prove()
