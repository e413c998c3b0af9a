"""Tells a turn that calls a tool, whose conversation will soon be back, from one that answers.

vLLM parses tool calls in the API server, after the scheduler has let go of the blocks. But most models mark a
call with a token of its own, which is the same on every route and with any parser, or none.
"""

import logging
import re
from typing import Any

from kvscope_runtime.vllm_bridge.engine_core.job import Job

_MARK = re.compile(
    r"(tool|function).?(call|request)|\|(call|python_tag|python_start|eom_id|action_start|tools_prefix)\||DSML",
    re.IGNORECASE,
)

logger = logging.getLogger(__name__)


def tool_call_tokens(tokenizer: Any) -> dict[str, int]:
    special = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
    tokens = special | tokenizer.get_added_vocab()
    return {text: token for text, token in tokens.items() if _MARK.search(text)}


class Endings:
    def __init__(self, scheduler: Any) -> None:
        self.tool_calls = 0
        self._marks: frozenset[int] = frozenset()
        if (tokenizer := getattr(scheduler.structured_output_manager, "tokenizer", None)) is not None:
            try:
                self._marks = frozenset(tool_call_tokens(tokenizer).values())
            except (AttributeError, NotImplementedError) as error:
                logger.warning("Adaptive eviction cannot tell tool calls with this tokenizer: %r", error)

    def note(self, job: Job) -> None:
        """Before its blocks are freed."""
        if self._marks and not self._marks.isdisjoint(job.request.output_token_ids):
            job.calls_tool = True
            self.tool_calls += 1
