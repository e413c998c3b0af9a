"""Shows vLLM only the model or adapter that the gate bound the `Call` in the context to."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kvscope_runtime.gate.access.call import CURRENT
from kvscope_runtime.gate.state import PodState
from kvscope_runtime.vllm_bridge.compat.hooks import ADAPTERS, NAMES
from kvscope_runtime.vllm_bridge.compat.patches import Patches


class _CallsAdapter(Mapping[str, Any]):
    """All that vLLM sees of the adapters: the revision that this call is bound to, under the name it used."""

    def __init__(self, loras: Mapping[str, Any]) -> None:
        self._loras = loras
        self.on_use: Callable[[], object] = lambda: None

    def __getitem__(self, name: str) -> Any:
        return self._visible()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._visible())

    def __len__(self) -> int:
        return len(self._visible())

    def _visible(self) -> dict[str, Any]:
        self.on_use()
        call = CURRENT.get()
        if call is None or call.stamp is None or not (call.model and call.adapter):
            return {}
        return {call.model: self._loras[call.stamp.adapter_revision]}


def bind_models(models: Any, loras: Mapping[str, Any], pod: PodState, patches: Patches) -> None:
    """The gate has resolved the model's name, so names change live and no body has to be rewritten."""

    def is_base_model(model_name: str) -> bool:
        call = CURRENT.get()
        return call is not None and call.adapter is None and call.model == model_name

    def model_name(lora_request: Any = None) -> str:
        call = CURRENT.get()
        return call.model if call and call.model and call.adapter else pod.enforced.bundle.served_names[0]

    patches.fits(ADAPTERS)
    visible = _CallsAdapter(loras)
    visible.on_use = patches.put(ADAPTERS, models, "lora_requests", visible)
    patches.wrap(ADAPTERS, models, "is_base_model", is_base_model)
    if patches.fits(NAMES):
        patches.wrap(NAMES, models, "model_name", model_name)
