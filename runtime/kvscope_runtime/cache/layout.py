"""What a model keeps of a prompt, as groups of layers that draw on one pool of equal blocks.

Full attention keeps a *chain*: a block for every part of the prompt. Other layers need only a *checkpoint* at
the place where a hit ends: the blocks of their window or chunk, or one recurrent state. A place that has both
is a *stop*. It is named by its *reach*, the number of tokens that a prompt must share in order to hit there.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Kind = Literal["full", "window", "chunk", "state", "scratch"]
"""Scratch blocks are never cached."""
Slot = tuple[int, int]
"""A group's number, and the index of a block in its table."""


@dataclass(frozen=True, slots=True)
class Group:
    kind: Kind
    block_size: int
    span: int = 0
    """The tokens of a window or a chunk."""
    most: int = sys.maxsize
    """The most blocks that a running request holds."""
    drafts: int = 0
    """Further blocks that a running request holds, for the states after its draft tokens."""

    def needs(self, hit: int, reach: int) -> range:
        """The blocks that must be cached for a hit of so many tokens."""
        size, end = self.block_size, -(-reach // self.block_size)
        if self.kind == "window":
            return range(max((hit - self.span + 1) // size, 0), end)
        if self.kind == "chunk":
            return range((hit - hit % self.span) // size, end)
        if self.kind == "state":
            return range((hit - 1) // size, (hit - 1) // size + 1)
        return range(end if self.kind == "full" else 0)


@dataclass(frozen=True)
class Layout:
    block_size: int
    """A multiple of each group's."""
    groups: tuple[Group, ...]
    lookahead: int = 0
    """The tokens after a block on which its state depends, as under EAGLE and MTP."""
    recomputed: int = 0
    """The tokens that the engine cuts off a hit, where its hashes do not cover the lookahead."""

    @classmethod
    def plain(cls, block_size: int) -> "Layout":
        return cls(block_size, (Group("full", block_size),))

    @cached_property
    def width(self) -> int:
        """The most blocks of the pool that `block_size` cached tokens take, with their own checkpoint."""
        return sum(self.block_size // each.block_size for each in self.groups if each.kind != "scratch") or 1

    @cached_property
    def has_checkpoints(self) -> bool:
        return any(group.kind in ("window", "chunk", "state") for group in self.groups)

    @cached_property
    def has_states(self) -> bool:
        """The engine must end a step wherever it is to keep one."""
        return any(group.kind == "state" for group in self.groups)

    def to_run(self, tokens: int, held: Sequence[int] = ()) -> int:
        """The most blocks that a request needs for so many tokens, given the length of each group's table."""
        total = 0
        for number, group in enumerate(self.groups):
            more = -(-tokens // group.block_size) + group.drafts - (held[number] if held else 0)
            if more > 0:
                total += min(more, group.most)
        return total

    def to_keep(self, stops: Iterable[int]) -> list[list[int]]:
        """For each group, the blocks that make these stops, which must be in rising order."""
        kept: list[list[int]] = [[] for _ in self.groups]
        for reach in stops:
            for group, indices in zip(self.groups, kept, strict=True):
                needs = group.needs(reach - self.recomputed, reach)
                indices += range(max(needs.start, indices[-1] + 1 if indices else 0), needs.stop)
        return kept

    def usable(self, reach: int) -> int:
        """Bit i is set if a stop's blocks also make one after i + 1 blocks, as a whole window's do."""
        size = self.block_size
        usable = (1 << reach // size) - 1
        for group in self.groups:
            start = group.needs(reach - self.recomputed, reach).start * group.block_size
            if group.kind == "chunk" and start:
                edges = sum(1 << edge // size - 1 for edge in range(group.span, start + 1, group.span))
                usable &= -1 << start // size | edges
            elif start:
                usable &= (reach % size == 0) << reach // size >> 1
        return usable
