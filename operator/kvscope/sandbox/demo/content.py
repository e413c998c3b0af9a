"""The demo's model and prompts."""

import json
import random
import shutil
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from kvscope.sandbox.errors import SandboxError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = "example/support-lora"
WEIGHTS = "model.safetensors"
_FILES = (
    *("config.json", "generation_config.json", WEIGHTS),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)

_GOODS = ("lamps", "kettles", "chairs", "rugs", "mirrors", "clocks")
HANDBOOK = "You answer questions about the shop's handbook. " + " ".join(
    f"Section {number}: {goods} can be returned within {number * 5 + 5} days if they are unused and in their "
    f"own box. Delivery of {goods} takes {number + 1} working days, and is free for orders above "
    f"{number * 10} euros."
    for number, goods in enumerate(_GOODS, start=1)
)
QUESTION = "Within how many days can lamps be returned?"


def random_tokens(count: int, *, seed: str) -> list[int]:
    """A prompt of an exact length that shares no block with any other."""
    return random.Random(seed).choices(range(100, 40_000), k=count)


def download_model(report: Callable[[str], None]) -> dict[str, Path]:
    """From the user's Hugging Face cache, which is filled if need be."""

    class Progress(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            quiet = {"disable": False, "leave": False}
            super().__init__(*arguments, **options | quiet)  # type: ignore[no-untyped-call]

        def display(self, *_: object, **__: object) -> None:
            if self.total and self.total > 1e7:
                report(f"{self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB")

    def fetch(name: str) -> Path:
        found = try_to_load_from_cache(MODEL, name)
        return Path(found if isinstance(found, str) else hf_hub_download(MODEL, name, tqdm_class=Progress))

    try:
        return {name: fetch(name) for name in _FILES}
    except Exception as error:  # The client lets errors of its HTTP library through.
        raise SandboxError(f"could not download {MODEL} (HF_ENDPOINT names a mirror): {error}") from error


def retrained(weights: Path, copy: Path) -> Path:
    """Stands in for new training: a copy in which the first layer ignores 16 of its inputs."""
    shutil.copyfile(weights, copy)
    with copy.open("r+b") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        tensor = json.loads(file.read(length))["model.layers.0.input_layernorm.weight"]
        start, end = tensor["data_offsets"]
        file.seek(8 + length + start)
        file.write(bytes(16 * (end - start) // tensor["shape"][0]))
    return copy
