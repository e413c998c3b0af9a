"""Which of vLLM's speculative methods read a draft, and whether flags name one that is not pinned."""

import re
from collections.abc import Mapping

from kvscope_runtime.contract.files import LEAVES_FOLDER

TAKE_NO_MODEL = ("ngram", "ngram_gpu", "suffix", "extract_hidden_states", "custom_class")
NEED_A_MODEL = ("draft_model", "medusa", "mlp_speculator")
MAY_USE_A_FOLDER = ("eagle", "eagle3", "dflash")
"""Without a draft, vLLM 0.36 looks for one in the target's folder of the method's name."""

REMEDY = "declare the draft as a Model, and name that in engine.speculative.modelRef"

_CLASS = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+")


def unpinned_draft(config: Mapping[str, object]) -> str | None:
    """`config` is vLLM's. Its `model` may also hold a method's name, or a class of the image."""
    model, method, folder = config.get("model"), config.get("method"), config.get("subfolder")
    if folder and re.search(LEAVES_FOLDER, str(folder)):
        return str(folder)
    if model is None or method in (*TAKE_NO_MODEL, "[ngram]"):
        return None
    if method is None and (model in ("ngram", "[ngram]") or _CLASS.fullmatch(str(model))):
        return None
    return str(model)
