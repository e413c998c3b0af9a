"""The identity: every input that decides computed state, as a flat map from name to text.

Being flat, it names what changed between two versions, and an old runtime can check a newer one's digest.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from kvscope_runtime.contract.encoding import digest_of
from kvscope_runtime.contract.files import File, content_digest, part_digests

FORMAT = 1

# An input that is not set is absent. Numbers are decimal text.
IMAGE = "engine.image"
DTYPE = "engine.dtype"
KV_CACHE_DTYPE = "engine.kvCacheDtype"
QUANTIZATION = "engine.quantization"
BLOCK_SIZE = "engine.blockSize"
TENSOR_PARALLEL_SIZE = "engine.tensorParallelSize"
PIPELINE_PARALLEL_SIZE = "engine.pipelineParallelSize"
NODES = "engine.nodes"
DATA_PARALLEL_SIZE = "engine.dataParallelSize"
"""Ranks split a model's experts among them, so their number changes the computation."""
MAX_MODEL_LEN = "engine.maxModelLen"
MAX_LORA_RANK = "engine.maxLoraRank"
SPECULATIVE_METHOD = "engine.speculative.method"
SPECULATIVE_TOKENS = "engine.speculative.numTokens"
REWRITES = "engine.rewrites"
"""Their names, sorted and joined by commas."""
DRAFT = "draft"
"""The content digest of the Model that drafts."""
ARG = "engine.args."
"""Followed by a flag's name without its dashes; the value is the JSON list of the flag's values."""
ENV = "engine.env."

Rewrite = Literal["SortToolKeys", "SortTools", "DropStrictFalse", "SystemRemindersAsUser"]
REWRITE_NAMES: tuple[Rewrite, ...] = get_args(Rewrite)


def identity_digest(inputs: Mapping[str, str]) -> str:
    return digest_of({"format": FORMAT, "inputs": dict(inputs)})


def content_inputs(
    *, model: Sequence[File], tokenizer: Sequence[File] | None = None, chat_template: str | None = None
) -> dict[str, str]:
    """An override adds to the model's own part and does not replace it: a processor may read either."""
    inputs = part_digests(model)
    if tokenizer is not None:
        inputs["tokenizer"] = digest_of([inputs.get("tokenizer"), content_digest(tokenizer)])
    if chat_template is not None:
        inputs["chatTemplate"] = digest_of([inputs.get("chatTemplate"), chat_template])
    return inputs


def changed_inputs(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
