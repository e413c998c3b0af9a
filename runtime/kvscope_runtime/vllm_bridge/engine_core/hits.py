"""Checks each hit against the owner of its blocks, and finds the public blocks that a prompt starts with.

A request's own hashes are always its private chain. Public hashes stand in for the first ones only during a
lookup, so no request can chain a block from a public parent, or store anything under a public hash.
"""

import logging
from typing import Any

from kvscope_runtime.cache.public import Node
from kvscope_runtime.cache.scoped import ScopedCache
from kvscope_runtime.contract.engine import SELF_TEST
from kvscope_runtime.vllm_bridge.compat.hooks import HITS
from kvscope_runtime.vllm_bridge.compat.patches import Patches
from kvscope_runtime.vllm_bridge.engine_core.job import Job

logger = logging.getLogger(__name__)


class HitCheck:
    def __init__(self, manager: Any, cache: ScopedCache, jobs: dict[str, Job], patches: Patches) -> None:
        self._manager = manager
        self._cache = cache
        self._jobs = jobs
        patches.fits(HITS)
        self._stock_lookup = patches.wrap(HITS, manager, "get_computed_blocks", self._lookup)

    def _lookup(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        job = self._jobs[request.request_id]
        public = job.public_path(self._cache.public)
        hit = self._lookup_with(public, request, *args, **kwargs)
        job.hit, job.hit_tokens = hit[:2]
        if not hit[1]:
            return hit
        blocks = [block.block_id for group in hit[0].blocks for block in group if not block.is_null]
        if self._cache.owns(job, blocks, public):
            return hit
        job.hit, job.hit_tokens = self._manager.empty_kv_cache_blocks, 0
        if not job.mismatched:
            job.mismatched = True
            self._cache.owner_mismatches += 1
            if not job.stamp.scope.startswith(SELF_TEST):
                logger.error("A hit for scope %r held another's blocks: served as a miss", job.stamp.scope)
        return self._manager.empty_kv_cache_blocks, 0, 0

    def _lookup_with(self, public: list[Node], request: Any, *args: Any, **kwargs: Any) -> Any:
        private = request.block_hashes
        if public:
            request.block_hashes = [node.hash for node in public] + private[len(public) :]
        try:
            return self._stock_lookup(request, *args, **kwargs)
        finally:
            request.block_hashes = private
