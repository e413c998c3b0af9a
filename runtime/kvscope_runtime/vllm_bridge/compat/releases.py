"""Which vLLM versions kvscope runs on, and a check of its hooks that comes before a model's long load."""

import importlib
import inspect
import pkgutil
import re
from types import ModuleType

from kvscope_runtime.gate.access.errors import Unfit

OLDEST, NEWEST = (0, 32), (0, 35)
REMEDY = "Set engine.image to vLLM {}.{} to {}.{}, or upgrade kvscope.".format(*OLDEST, *NEWEST)

# What the front end replaces or calls, with the parameters that it relies on coming first.
HOOKS = {
    "vllm.entrypoints.launchers.api_server.entry:run_server": "args",
    "vllm.entrypoints.launchers.api_server.entry:serve_http": "app",
    "vllm.entrypoints.openai.models.serving:OpenAIServingModels.is_base_model": "self model_name",
    "vllm.entrypoints.openai.models.serving:OpenAIServingModels.model_name": "self lora_request",
    "vllm.exceptions:GracefulHTTPError": "message http_status",
    "vllm.lora.request:LoRARequest": "lora_name lora_int_id lora_path",
    "vllm.multimodal.processing.inputs:ProcessorInputs.get_mm_hashes": "self",
    "vllm.renderers.online_renderer:OnlineRenderer.render_chat": "self request",
    "vllm.v1.engine.core_client:AsyncMPClient.add_request_async": "self request",
    "vllm.v1.engine.core_client:AsyncMPClient.call_utility_async": "self method",
    "vllm.v1.engine.output_processor:OutputProcessor.abort_requests": "self request_ids internal",
    "vllm.v1.engine.output_processor:OutputProcessor.add_request": "self request",
    "vllm.v1.engine.output_processor:OutputProcessor.do_tracing": "self engine_core_output",
    "vllm.v1.engine.output_processor:OutputProcessor.process_outputs": "self engine_core_outputs",
    "vllm.v1.engine.output_processor:instrument_manual": "",
}


def require_supported() -> str:
    """Returns vLLM's version. A newer one may share state in ways that nobody has reviewed."""
    try:
        version: str = importlib.import_module("vllm").__version__
    except ImportError as error:
        raise Unfit(f"vLLM cannot be imported ({error}). {REMEDY}") from error
    if not OLDEST <= _release(version) <= NEWEST:
        raise Unfit(f"vLLM {version} is not supported. {REMEDY}")
    for name, parameters in HOOKS.items():
        if problem := _misfit(name, parameters.split()):
            raise misfit(version, problem)
    return version


def mixes_up_adapters() -> bool:
    """Whether this build needs `cpu_lora`."""
    import vllm
    from vllm.platforms import current_platform

    return bool(current_platform.is_cpu()) and _release(vllm.__version__) < (0, 35)


def misfit(version: str, problem: object) -> Unfit:
    return Unfit(f"vLLM {version} does not fit kvscope's hooks: {problem}. {REMEDY}")


def module(*names: str) -> ModuleType:
    """A module that has moved between versions."""
    for name in names[:-1]:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not name.startswith(error.name or "?"):
                raise
    return importlib.import_module(names[-1])


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _misfit(name: str, parameters: list[str]) -> str | None:
    try:
        found = list(inspect.signature(pkgutil.resolve_name(name)).parameters)
    except (ImportError, AttributeError) as error:
        return f"{name} cannot be loaded ({error})"
    return None if found[: len(parameters)] == parameters else f"{name} takes {found}, not {parameters}"
