"""Has vLLM load an adapter into copies of its own managers, to see what becomes of each tensor.

vLLM passes over a tensor that names no layer, and pads or cuts one of the wrong size. Which it does depends
on the model, the flags and the release, so only its own code can tell. The engine's slots stay as they are.
"""

import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from kvscope_runtime.gate.sync.adapter_reach import Fate, Rehearsal, Way, note_fate
from kvscope_runtime.vllm_bridge.compat.hooks import REHEARSAL
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.worker.tracing import Delivery, Tracer

_ID = 1


class Rehearser:
    def __init__(self, runner: Any, patches: Patches) -> None:
        self._patches = patches
        patches.fits(REHEARSAL)
        self._manager = runner.lora_manager._adapter_manager
        self._loader = _copy_of(runner.lora_manager)
        self._build: Callable[..., Any]

        def from_lora_tensors(**arguments: Any) -> Any:
            on_use()
            return self._build(**arguments)

        stock = self._stock_class = runner.lora_manager._lora_model_cls
        watched = type(stock.__name__, (stock,), {"from_lora_tensors": staticmethod(from_lora_tensors)})
        on_use = patches.put(REHEARSAL, self._loader, "_lora_model_cls", watched)

    def rehearse(self, folder: str, *, tokens: int) -> Rehearsal:
        """`tokens` is the size of the tokenizer's vocabulary, which the model's own may exceed."""
        tracer, modules = Tracer(), {}

        def build(tensors: dict[str, Any], **arguments: Any) -> Any:
            blanks = {name: tracer.stand_in(name, tensor) for name, tensor in tensors.items()}
            adapter = self._stock_class.from_lora_tensors(tensors=blanks, **arguments)
            for module, weights in adapter.loras.items():
                modules.update(dict.fromkeys(tracer.names([weights.lora_a, weights.lora_b]), module))
            return adapter

        try:
            self._load(folder, build, tracer)
            fates = {name: Fate(self._why_unused(module), module) for name, module in modules.items()}
            for name, fate in self._judge(tracer.deliveries, tokens):
                note_fate(fates, name, fate)
        except Exception as error:  # In 0.32, a call that fails in one of several workers derails the next.
            place = traceback.extract_tb(error.__traceback__)[-1].name
            return Rehearsal(error=str(error).replace(folder, "it") or f"{type(error).__name__} in {place}")
        packed = (name for names in self._manager.packed_modules.values() for name in names[:8])
        return Rehearsal(fates, layers=[*packed, *self._manager.modules])

    def prove(self) -> None:
        """Rehearses one layer of the adapter that vLLM warms up with, beside a tensor that is for none."""
        tracer, manager = Tracer(), self._manager

        def build(**_: Any) -> Any:
            rank = manager.get_dummy_lora_warmup_rank(min(8, manager.lora_config.max_lora_rank))
            adapter = manager.create_dummy_lora(_ID, rank, self._loader.embedding_modules)
            first = next(iter(adapter.loras))
            own = {name: each for name, each in adapter.loras.items() if f"{name}.".startswith(f"{first}.")}
            adapter.loras = own | {"stray": _copy_of(own[first])}
            for name, weights in adapter.loras.items():
                weights.lora_a = _stand_ins(tracer, "stray" if name == "stray" else "own", weights.lora_a)
            return adapter

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "adapter_config.json").write_text('{"r": 1, "lora_alpha": 1, "target_modules": []}')
            save_file({}, Path(folder, "adapter_model.safetensors"), metadata={"format": "pt"})
            try:
                self._load(folder, build, tracer)
            except Exception as error:
                self._patches.give_up(REHEARSAL, f"vLLM's own adapter does not load: {error!r}")
        if {name for name, _ in self._judge(tracer.deliveries, 0)} != {"own"}:
            self._patches.give_up(REHEARSAL, "a tensor cannot be followed into its layer")

    def _load(self, folder: str, build: Callable[..., Any], tracer: Tracer) -> None:
        manager = self._loader._adapter_manager = _copy_of(self._manager)
        manager.modules = {name: _copy_of(layer) for name, layer in manager.modules.items()}
        manager.lora_index_to_id = [None] * manager.lora_slots
        for name in ("_registered_adapters", "_active_adapters"):
            setattr(manager, name, type(getattr(manager, name))(1, lambda _: None))

        def build_traced(**arguments: Any) -> Any:
            tracing.enter_context(tracer)  # Not sooner: it would keep the file's tensors from being set up.
            return build(**arguments)

        self._build = build_traced
        try:
            with ExitStack() as tracing:
                self._loader.add_adapter(LoRARequest("rehearsal", _ID, folder))
        finally:
            del self._build, self._loader._adapter_manager

    def _judge(self, deliveries: list[Delivery], tokens: int) -> Iterator[tuple[str, Fate]]:
        buffers: dict[int, tuple[str, Any, Any]] = {}
        for module, layer in self._manager.modules.items():
            for value in vars(layer).values():
                for each in value if isinstance(value, tuple) else [value]:
                    if isinstance(each, torch.Tensor):
                        buffers.setdefault(each.untyped_storage().data_ptr(), (module, layer, each))
        for delivery in deliveries:
            if found := buffers.get(delivery.target.untyped_storage().data_ptr()):
                module, layer, buffer = found
                for name in delivery.names:
                    way = Way.APPLIED if name in delivery.finished else Way.CUT
                    if delivery.shape != delivery.target.shape or _is_narrow(
                        name, delivery.shape, layer, buffer, tokens
                    ):
                        way = Way.MISFIT
                    yield name, Fate(way, module)

    def _why_unused(self, module: str) -> Way:
        manager = self._manager
        if module.rpartition(".")[2] in getattr(manager, "disabled_embedding_modules", ()):
            return Way.EMBEDDINGS_OFF
        if manager.supports_mm and not manager.supports_tower_connector_lora:
            towers = (*manager.mm_mapping.tower_model, *manager.mm_mapping.connector)
            if module.startswith(towers):
                return Way.TOWERS_OFF
        return Way.NO_LAYER if manager._match_target_modules(module) else Way.NOT_TARGETED


def _is_narrow(name: str, shape: tuple[int, ...], layer: Any, buffer: Any, tokens: int) -> bool:
    """Whether it leaves some of the layer's inputs or outputs out. Only padding may be."""
    if ".lora_" not in name:
        return False  # A whole classification head, whose shape vLLM checks.
    axis = -1 if ".lora_A." in name else -2
    needed = buffer.shape[axis]
    if tokens and needed == getattr(layer.base_layer, "org_vocab_size", None):
        needed = min(needed, tokens)
    elif experts := vars(layer).get("moe_config"):
        # Gate and up may share a buffer, and the last shard gets the padding of all.
        inner = experts.intermediate_size_per_partition - experts.intermediate_size_per_partition_unpadded
        needed -= max(experts.hidden_dim - experts.hidden_dim_unpadded, 2 * layer.tp_size * inner)
    return bool(shape[axis] < needed)


def _stand_ins(tracer: Tracer, name: str, weights: Any) -> Any:
    if isinstance(weights, list):
        return [each if each is None else tracer.stand_in(name, each) for each in weights]
    return tracer.stand_in(name, weights)


def _copy_of(original: Any) -> Any:
    """With lists, sets and dicts of its own. It shares all tensors, which the tracer guards."""
    made = object.__new__(type(original))
    for name, value in vars(original).items():
        vars(made)[name] = value.copy() if isinstance(value, (list, set, dict)) else value
    return made
