"""The two memory tiers, for full attention. Each keeps a copy of what requests leave on the device."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from kvscope_runtime.cache.accounts import Visit
from kvscope_runtime.cache.prompt import PromptBlocks
from kvscope_runtime.cache.scoped import Kept, ScopedCache
from kvscope_runtime.cache.tier import Tier


class StockTier:
    """vLLM 0.36's offloading connector and CPU manager, at their defaults: LRU, a prompt's end first."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held: OrderedDict[int, None] = OrderedDict()

    def serve(self, hashes: Sequence[int], *, on_device: int) -> int:
        """Returns how many blocks it adds to the device's hit, which may include a prompt's very last."""
        held = self._held
        loaded = len(list(takewhile(held.__contains__, hashes[on_device:])))
        # After a load, the connector does not offer again what the device had.
        offered = hashes[on_device if loaded else 0 :][: self._slots]
        for block_hash in reversed(offered):
            held[block_hash] = None
            held.move_to_end(block_hash)
        while len(held) > self._slots:
            held.popitem(last=False)
        return loaded


class ScopedTier:
    """The code that pods run."""

    def __init__(self, slots: int, cache: ScopedCache) -> None:
        self._tier, self._layout = Tier(slots, cache), cache.layout
        self._tier.configure()

    def has(self, visit: Visit, block_hash: int) -> bool:
        return self._tier.find(visit.owner, (block_hash, 0)) is not None

    def store(self, visit: Visit, hashes: Sequence[int], blocks: Sequence[int], kept: Kept) -> None:
        if own := self._tier.visit(visit):
            prompt = PromptBlocks(self._layout, hashes, self._layout.block_size)
            self._tier.store(own, prompt, kept, {(h, 0): b for h, b in zip(hashes, blocks, strict=False)})
            self._tier.take_stores()
