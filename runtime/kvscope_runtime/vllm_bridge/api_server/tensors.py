"""Reads what the checks of an adapter need from safetensors files."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from kvscope_runtime.gate.sync.engine import EngineError

_ROWS = 1024


def shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Reads only the file's header."""
    try:
        with safe_open(path, framework="pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise EngineError(f"{path.name} is not a safetensors file: {error}") from error


def peaks(path: Path) -> dict[str, float]:
    """Each tensor's largest magnitude, which is a NaN if it holds one."""
    try:
        with safe_open(path, framework="pt") as file:
            tensors = ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
            return {name: float(each.float().abs().max()) if each.numel() else 0.0 for name, each in tensors}
    except (RuntimeError, SafetensorError) as error:
        raise EngineError(f"{path.name} cannot be read as numbers: {error}. Export it again.") from error


def repeats_base(path: Path, name: str, *, base: Path) -> bool:
    """PEFT saves a copy of each embedding that it adapts. Training may have changed that, or its length."""
    with safe_open(path, framework="pt") as file:
        copy = file.get_slice(name)
        if len(shape := tuple(copy.get_shape())) != 2:
            return False
        for shard in base.rglob("*.safetensors"):
            alike = [key for key, its in shapes(shard).items() if its[1:] == shape[1:] and its >= shape]
            with safe_open(shard, framework="pt") as weights:
                if any(_starts_with(weights.get_slice(key), copy, rows=shape[0]) for key in alike):
                    return True
    return False


def _starts_with(whole: Any, part: Any, *, rows: int) -> bool:
    """Within the rounding of bfloat16, since a trainer may have loaded the model in another dtype."""
    spans = (slice(start, min(start + _ROWS, rows)) for start in range(0, rows, _ROWS))
    return all(torch.allclose(whole[s].float(), part[s].float(), rtol=2**-8, atol=2**-24) for s in spans)
