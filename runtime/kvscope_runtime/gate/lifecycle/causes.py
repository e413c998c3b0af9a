"""The reasons for which engines commonly fail, known by the words of vLLM, torch and CUDA."""

import re
from typing import NamedTuple

_SMALLER = "raise engine.tensorParallelSize, set engine.quantization, or use a GPU with more memory"


class _Known(NamedTuple):
    pattern: str
    advice: str
    """May use the pattern's groups, which hold only numbers."""


_KNOWN = (
    _Known(
        r"max seq len \((\d+)\).*estimated maximum model length is (\d+)",
        r"A context of \1 tokens is too long for the KV cache. "
        r"Set engine.maxModelLen to \2 or less, or raise cache.sizePerDevice.",
    ),
    _Known(
        r"max seq len \((\d+)\).*larger than the available KV cache",
        r"A context of \1 tokens is too long for the KV cache. "
        "Lower engine.maxModelLen, or raise cache.sizePerDevice.",
    ),
    _Known(
        r"max_model_len \((\d+)\) is greater than the derived max_model_len \(\w+=(\d+)",
        r"A context of \1 tokens is too long for the model. Set engine.maxModelLen to \2 or less.",
    ),
    _Known(
        "No available memory for the cache blocks|Cannot auto-fit max_model_len",
        "Out of memory: the model leaves no room for the KV cache. Lower engine.maxModelLen, raise any "
        f"--gpu-memory-utilization in engine.args, {_SMALLER}.",
    ),
    _Known(
        "Free memory on device .* on startup is less than",
        "Out of memory: too little of the GPU's memory is free. Give the pod a GPU of its own in resources, "
        "or lower --gpu-memory-utilization in engine.args.",
    ),
    _Known(
        "(CUDA|HIP)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED",
        "Out of memory on the GPU. Lower cache.sizePerDevice, engine.maxModelLen or engine.maxLoras, "
        f"{_SMALLER}.",
    ),
    _Known(
        r"Available memory on node \d+ .* is less than|can't allocate memory|\bMemoryError",
        "Out of memory on the host. Raise resources.limits.memory, or on a CPU lower cache.sizePerDevice.",
    ),
    _Known(
        "NVIDIA driver on your system is too old|CUDA driver version is insufficient"
        "|PTX was compiled with an unsupported toolchain|forward compatibility was attempted"
        "|unsupported display driver / cuda driver combination",
        "The node's NVIDIA driver is too old for the image's CUDA, or does not match it. Upgrade the "
        "driver, or set engine.image to a build for the driver's CUDA.",
    ),
    _Known(
        "no kernel image is available",
        "The image has no kernels for this GPU. Set engine.image to a build that has, or choose other nodes "
        "in podTemplate.",
    ),
    _Known(
        "Found no NVIDIA driver|No CUDA GPUs are available|might not have a CUDA gpu"
        "|Failed to infer device type",
        "The container sees no GPU. Ask for one in resources.limits, and check the node's driver.",
    ),
    _Known(
        r"Failed core proc\(s\): \{[^}]*: -9\b",
        "The engine core was killed, most likely for lack of memory. Raise resources.limits.memory.",
    ),
)


def advice_for(error: str) -> str:
    """The cause in kvscope's terms with its remedy, if it is known. It repeats none of the error's text."""
    return next((found.expand(k.advice) for k in _KNOWN if (found := re.search(k.pattern, error))), "")
