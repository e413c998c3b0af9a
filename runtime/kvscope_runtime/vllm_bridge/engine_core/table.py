"""vLLM's table of cached blocks, as one request's hashes see it."""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core import kv_cache_utils

from kvscope_runtime.cache.checkpoints import Piece
from kvscope_runtime.cache.prompt import Key
from kvscope_runtime.cache.public import Node


class RequestTable:
    __slots__ = ("_hashes", "_pool")

    def __init__(self, pool: Any, hashes: Sequence[bytes]) -> None:
        self._pool = pool
        self._hashes = hashes

    def hash_at(self, end: int) -> bytes | None:
        index = end // self._pool.hash_block_size - 1
        return self._hashes[index] if 0 <= index < len(self._hashes) else None

    def find(self, group: int, end: int) -> int | None:
        found = (block_hash := self.hash_at(end)) and self._pool.get_cached_block(block_hash, [group])
        return int(found[0].block_id) if found else None

    def pieces(self, blocks: list[int]) -> list[Piece]:
        group_of, found = kv_cache_utils.get_group_id, map(self._pool.blocks.__getitem__, blocks)
        return [(each.block_hash_num_tokens, group_of(each.block_hash), each.block_id) for each in found]


def key_of(block: Any) -> Key:
    return kv_cache_utils.get_block_hash(block.block_hash), kv_cache_utils.get_group_id(block.block_hash)


def public_hashes(path: Sequence[Node]) -> list[Any]:
    return [block_hash for node in path for block_hash in node.hashes]


def idle_in(hit: Sequence[Sequence[Any]]) -> int:
    """How many of a hit's blocks nobody is using."""
    return sum([not (block.ref_cnt or block.is_null) for table in hit for block in table])
