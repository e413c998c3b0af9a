"""What vLLM's pool keeps: the blocks that hold each hash, oldest first, and each block's hash."""

from collections.abc import Iterable
from itertools import takewhile


class HashTable:
    def __init__(self) -> None:
        self.holders: dict[int, list[int]] = {}
        self.hash_of: dict[int, int] = {}

    def lookup(self, hashes: Iterable[int]) -> list[int]:
        return [holders[0] for holders in takewhile(bool, map(self.holders.get, hashes)) if holders]

    def store(self, blocks: Iterable[int], hashes: Iterable[int]) -> None:
        for block, block_hash in zip(blocks, hashes, strict=False):
            self.hash_of[block] = block_hash
            self.holders.setdefault(block_hash, []).append(block)

    def forget(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if (block_hash := self.hash_of.pop(block, None)) is not None:
                holders = self.holders[block_hash]
                holders.remove(block)
                if not holders:
                    del self.holders[block_hash]
