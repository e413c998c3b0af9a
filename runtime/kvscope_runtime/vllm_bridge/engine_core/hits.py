"""Checks each hit against the owner of its blocks, and finds the public blocks that a prompt starts with.

A request's own hashes are always its private chain. Public hashes stand in for the first ones only during a
lookup, so no request can chain a block from a public parent, or store anything under a public hash.
"""

import logging
from typing import Any

from kvscope_runtime.cache.public import Node
from kvscope_runtime.contract.engine import SELF_TEST
from kvscope_runtime.vllm_bridge.compat.hooks import HITS
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core.blocks import StockBlocks
from kvscope_runtime.vllm_bridge.engine_core.job import Job
from kvscope_runtime.vllm_bridge.engine_core.table import public_hashes

logger = logging.getLogger(__name__)


class HitCheck:
    def __init__(self, manager: Any, blocks: StockBlocks, jobs: dict[str, Job], patches: Patches) -> None:
        self._manager = manager
        self._blocks = blocks
        self._cache = blocks.cache
        self._jobs = jobs
        patches.fits(HITS)
        self._stock_lookup = patches.wrap(HITS, manager, "get_computed_blocks", self._lookup)

    def _lookup(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        job = self._jobs[request.request_id]
        public = job.public_path(self._cache.public)
        hit, tokens, junction = self._lookup_with(public, request, *args, **kwargs)
        if tokens and not self._cache.owns(job, hit.get_block_ids(), public):
            hit, tokens, junction = self._manager.empty_kv_cache_blocks, 0, 0
            self._note_mismatch(job)
        job.hit, job.hit_tokens = hit, tokens
        return hit, tokens, self._blocks.junction(job, junction)

    def _note_mismatch(self, job: Job) -> None:
        if not job.mismatched:
            job.mismatched = True
            self._cache.owner_mismatches += 1
            if not job.stamp.scope.startswith(SELF_TEST):
                logger.error("A hit for scope %r held another's blocks: served as a miss", job.stamp.scope)

    def _lookup_with(self, public: list[Node], request: Any, *args: Any, **kwargs: Any) -> Any:
        private = request.block_hashes
        if public:
            hashes = public_hashes(public)
            request.block_hashes = hashes + private[len(hashes) :]
        try:
            return self._stock_lookup(request, *args, **kwargs)
        finally:
            request.block_hashes = private
