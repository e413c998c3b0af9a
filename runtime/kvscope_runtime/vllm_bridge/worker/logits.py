"""Gives each row of a prompt's logits its own adapter, and makes an adapter's overflow show as a NaN.

vLLM tells the output layer one adapter for each sampled token, and then also runs it on a prompt's rows for
`prompt_logprobs`. Row i then gets request i's adapter, or the sizes differ and the engine dies.
"""

import math
from collections.abc import Callable
from typing import Any

from kvscope_runtime.vllm_bridge.compat.hooks import LOGITS
from kvscope_runtime.vllm_bridge.compat.patches import Patches


class AdapterLogits:
    def __init__(self, runner: Any, patches: Patches) -> None:
        self._batch: tuple[Any, ...] = ()
        """The step's adapter for each sampled token, the same for each token, and their requests."""
        self._hidden: Any = None
        """The step's hidden states, while vLLM scores slices of them."""
        self._changed = False
        scorer = getattr(runner, "prompt_logprobs_worker", None)
        patches.roots |= {"scorer": scorer} if scorer else {"first_runner": runner}
        patches.fits(LOGITS)
        self._activate = patches.wrap(LOGITS, runner, "_set_active_loras", self._remember)
        self._compute = patches.wrap(LOGITS, runner.model, "compute_logits", self._compute_logits)
        if scorer:
            for name in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs"):
                patches.wrap(LOGITS, scorer, name, self._scoring(getattr(scorer, name), 1))
        else:
            name = "_get_prompt_logprobs_dict"
            patches.wrap(LOGITS, runner, name, self._scoring(getattr(runner, name), 0))

    def _remember(self, *batch: Any, **kwargs: Any) -> None:
        self._batch = batch
        self._activate(*batch, **kwargs)

    def _scoring(self, stock: Callable[..., Any], position: int) -> Callable[..., Any]:
        def score(*args: Any, **kwargs: Any) -> Any:
            self._hidden = args[position]
            try:
                return stock(*args, **kwargs)
            finally:
                self._hidden = None
                if self._changed:
                    self._changed = False
                    self._activate(*self._batch)

        return score

    def _compute_logits(self, rows: Any, *args: Any, **kwargs: Any) -> Any:
        if (hidden := self._hidden) is not None:
            _, by_token, requests, *_ = self._batch
            first = (rows.storage_offset() - hidden.storage_offset()) // hidden.stride(0)
            adapters = by_token[first : first + len(rows)]
            self._changed = True
            self._activate(adapters, adapters, requests)
        logits = self._compute(rows, *args, **kwargs)
        if logits is not None and self._batch and self._batch[2]:
            # vLLM counts NaNs only. Overflow also gives an infinity, or from the last norm a row of zeros.
            logits.nan_to_num_(nan=math.nan, posinf=math.nan, neginf=-math.inf)
            logits.masked_fill_(~logits.any(dim=-1, keepdim=True), math.nan)
        return logits
