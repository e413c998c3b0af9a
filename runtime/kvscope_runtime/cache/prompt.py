"""A prompt as the tiers see it: the blocks that a hit needs, each under its own key."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from kvscope_runtime.cache.layout import Layout

Key = tuple[Hashable, int]
"""A block's salted hash, and its group."""
Piece = tuple[int, int, Key]
"""The shortest reach that it serves, the token at which it ends, and its key."""


@dataclass(frozen=True, slots=True)
class PromptBlocks:
    layout: Layout
    hashes: Sequence[Hashable]
    unit: int
    """The tokens of each hash."""
    public: int = 0
    """Its leading tokens that are pinned on the device, and so in no tier."""

    def key(self, group: int, end: int) -> Key:
        return self.hashes[end // self.unit - 1], group

    def pieces(self, stops: Iterable[int]) -> list[Piece]:
        """What these stops need, which must be in rising order; the pieces are too."""
        layout, hashes, unit = self.layout, self.hashes, self.unit
        pieces: list[Piece] = []
        stops = list(stops)
        for number, group in enumerate(layout.groups):
            size, done, is_chain = group.block_size, self.public, group.kind == "full"
            for reach in stops:
                needs = group.needs(reach - layout.recomputed, reach)
                ends = range(max(needs.start * size, done) + size, needs.stop * size + 1, size)
                pieces += [
                    (end if is_chain else reach, end, (hashes[end // unit - 1], number)) for end in ends
                ]
                done = max(done, needs.stop * size)
        if len(layout.groups) > 1:
            pieces.sort(key=lambda piece: piece[0])
        return pieces

    def chains(self, has: Callable[[Key], bool], reach: int) -> bool:
        """Whether it has every chain's part of the last block before `reach`."""
        return all(
            has(self.key(number, end))
            for number, group in enumerate(self.layout.groups)
            if group.kind == "full"
            for end in range(reach, reach - self.layout.block_size, -group.block_size)
        )

    def farthest(self, has: Callable[[Key], bool], *, beyond: int, limit: int) -> int:
        """The last stop up to `limit`, or else `beyond`, up to which the chains are whole."""
        size, end = self.layout.block_size, beyond
        while end + size <= limit and self.chains(has, end + size):
            end += size
        return self.last_stop(has, beyond=beyond, end=end)

    def last_stop(self, has: Callable[[Key], bool], *, beyond: int, end: int) -> int:
        """The same, given that the chains are whole up to `end`."""
        layout = self.layout
        for reach in range(end, max(beyond, layout.recomputed), -layout.block_size):
            if all(
                has(self.key(number, edge))
                for number, group in enumerate(layout.groups)
                if group.kind != "full"
                for index in reversed(group.needs(reach - layout.recomputed, reach))
                if (edge := (index + 1) * group.block_size) > self.public
            ):
                return reach
        return beyond
