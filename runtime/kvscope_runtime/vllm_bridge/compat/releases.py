"""The vLLM that is installed, judged before a model's long load."""

import importlib
from types import ModuleType

from kvscope_runtime.contract import engine_releases
from kvscope_runtime.gate.access.errors import Unfit
from kvscope_runtime.vllm_bridge.compat.hooks import REGISTRY
from kvscope_runtime.vllm_bridge.compat.patches import DoesNotFit, Patches


def require_supported() -> str:
    """Returns vLLM's version."""
    try:
        version: str = importlib.import_module("vllm").__version__
    except ImportError as error:
        raise Unfit(f"vLLM cannot be imported ({error}). {engine_releases.REMEDY}") from error
    if why := engine_releases.why_unsupported(version):
        raise Unfit(f"vLLM {version} is not supported: {why}. {engine_releases.REMEDY}")
    try:
        for hook in REGISTRY.values():
            if hook.process == "api_server" and not (hook.features or hook.only_for):
                Patches().fits(hook)
    except DoesNotFit as error:
        raise misfit(version, error) from error
    return version


def mixes_up_adapters() -> bool:
    """Whether this build needs `cpu_lora`."""
    import vllm
    from vllm.platforms import current_platform

    return bool(current_platform.is_cpu()) and engine_releases.numbers(vllm.__version__) < (0, 35)


def misfit(version: str, problem: object) -> Unfit:
    return Unfit(f"vLLM {version} does not fit kvscope's hooks: {problem}. {engine_releases.REMEDY}")


def module(*names: str) -> ModuleType:
    """A module that has moved between versions."""
    for name in names[:-1]:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not name.startswith(error.name or "?"):
                raise
    return importlib.import_module(names[-1])
