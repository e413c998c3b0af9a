"""Has scopes take turns at compiling grammars, which vLLM does in order of arrival and cannot interrupt."""

import copy
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any
from unittest.mock import Mock

from kvscope_runtime.gate.http.lanes import Lanes
from kvscope_runtime.vllm_bridge.compat import wire
from kvscope_runtime.vllm_bridge.compat.hooks import GRAMMARS
from kvscope_runtime.vllm_bridge.compat.patches import Patches


def share_compilers(manager: Any, patches: Patches) -> None:
    """One scope gets as many threads as vLLM has in all, and as many again are left for the others."""
    if not (hasattr(manager, "tokenizer") and patches.fits(GRAMMARS)):
        return
    workers = manager.executor._max_workers
    lanes = Lanes(threads=2 * workers, per_scope=workers)

    def submit(work: Callable[..., Any], request: Any, *args: Any) -> Future[Any]:
        decoded = wire.decode_stamp(request.cache_salt, (request.trace_headers or {}).get(wire.STAMP_HEADER))
        return lanes.submit_for(decoded[0].scope if decoded else "", work, request, *args)

    patches.wrap(GRAMMARS, manager.executor, "submit", submit)
    # The proof. A real grammar would fix the backend, of which vLLM 0.32 keeps the first for good.
    trial = copy.copy(manager)
    trial.backend = trial._get_backend = trial._create_grammar = Mock()
    with suppress(Exception):
        trial.grammar_init(Mock(cache_salt=None))
