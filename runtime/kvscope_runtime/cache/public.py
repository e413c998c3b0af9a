"""Public prefixes: which are wanted, which are pinned, and how much of a prompt they cover.

Pinned blocks form a tree for each adapter revision, keyed by each block's tokens. Nothing is keyed by a
prefix's name, so a prefix that changes can never be served with its old state, and prefixes that start alike
share blocks. Only the runtime's own warming request adds to the tree.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvscope_runtime.cache.layout import Layout, Slot
from kvscope_runtime.contract.engine import PublicTokens

State = Literal["cold", "pinned", "too-large", "too-short"]


@dataclass(slots=True, eq=False)
class Node:
    slots: dict[Slot, int | None] = field(default_factory=dict)
    """The pool's blocks that end within these tokens; None until it is warmed."""
    hashes: Sequence[Hashable] = field(default=(), repr=False)
    """What they are cached under; none until it is warmed."""
    lora: str = ""
    """vLLM's name for the adapter that computed it."""
    is_stop: bool = False
    """Whether a checkpoint is pinned for a hit that ends here."""
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict, repr=False)


class PublicPrefixes:
    def __init__(self, layout: Layout) -> None:
        self.planned = 0
        """Blocks that will be pinned when every prefix that fits is warm."""
        self.version = 0
        """Rises whenever `match` might give another answer."""
        self._layout = layout
        self._roots: dict[str, Node] = {}
        self._paths: dict[str, list[Node]] = {}
        self._refused: dict[str, State] = {}

    def __bool__(self) -> bool:
        return bool(self._paths)

    def configure(self, prefixes: Sequence[PublicTokens], *, room: int) -> list[int]:
        """Plans the prefixes that fit in `room` blocks, in order. Returns the blocks to unpin."""
        old_roots, were_pinned = self._roots, self.pinned()
        self._roots, self._paths, self._refused, self.planned = {}, {}, {}, 0
        for prefix in prefixes:
            root = self._roots.setdefault(prefix.adapter_revision, Node())
            slots = self._slots(self._stops((len(prefix.tokens) - self._layout.lookahead) // self._size))
            more = slots.keys() - {slot for node in self._walk(root, prefix.tokens) for slot in node.slots}
            if not slots:
                self._refused[prefix.key] = "too-short"
            elif self.planned + len(more) > room:
                self._refused[prefix.key] = "too-large"
            else:
                self.planned += len(more)
                self._paths[prefix.key] = path = self._plan(root, prefix.tokens)
                for slot in more:
                    path[slots[slot]].slots[slot] = None
                old_path = self._walk(old_roots.get(prefix.adapter_revision, Node()), prefix.tokens)
                for node, old in zip(path, old_path, strict=False):
                    node.slots = {slot: old.slots.get(slot) for slot in node.slots}
                    node.hashes, node.lora = old.hashes, old.lora
        self.review()
        return sorted(were_pinned - self.pinned())

    def stops(self, key: str) -> list[int]:
        """Where a warming request must make checkpoints."""
        return self._stops(len(self._paths.get(key, ())))

    def match(self, tokens: Sequence[int], *, adapter_revision: str, lora: str) -> list[Node]:
        """The pinned blocks with which `tokens` start, as far as a hit can use them."""
        path = []
        for node in self._walk(self._roots.get(adapter_revision, Node()), tokens):
            if not node.hashes or node.lora != lora:
                break
            path.append(node)
        while path and self._layout.has_checkpoints and not path[-1].is_stop:
            path.pop()
        return path

    def to_warm(self, key: str, tokens: Sequence[int], *, adapter_revision: str) -> list[Node]:
        """The prefix's blocks, if it is wanted and `tokens` really start with it; otherwise none."""
        path = self._paths.get(key, [])
        walked = list(self._walk(self._roots.get(adapter_revision, Node()), tokens))
        return path if walked[: len(path)] == path else []

    def review(self) -> None:
        """Call when the nodes have changed."""
        self.version += 1
        for path in self._paths.values() if self._layout.has_checkpoints else ():
            for reach in self._stops(len(path)):
                needed = self._slots([reach]).items()
                path[reach // self._size - 1].is_stop = all(
                    path[position].slots[slot] is not None for slot, position in needed
                )

    def chill(self) -> list[int]:
        """Makes every prefix cold, and returns the blocks to unpin."""
        blocks = sorted(self.pinned())
        for path in self._paths.values():
            for node in path:
                node.slots, node.hashes = dict.fromkeys(node.slots), ()
        self.review()
        return blocks

    def pinned(self) -> set[int]:
        nodes = (node for path in self._paths.values() for node in path)
        return {block for node in nodes for block in node.slots.values() if block is not None}

    def states(self) -> dict[str, State]:
        def is_warm(path: list[Node]) -> bool:
            if self._layout.has_checkpoints:
                return all(path[reach // self._size - 1].is_stop for reach in self._stops(len(path)))
            return bool(path[-1].hashes)

        return self._refused | {
            key: "pinned" if is_warm(path) else "cold" for key, path in self._paths.items()
        }

    @property
    def _size(self) -> int:
        return self._layout.block_size

    def _stops(self, blocks: int) -> list[int]:
        """Also one before the end: a prompt's last token is computed, and a tokenizer may merge some."""
        reaches = ((blocks - 1) * self._size, blocks * self._size)
        return [reach for reach in reaches if reach > self._layout.recomputed]

    def _slots(self, stops: list[int]) -> dict[Slot, int]:
        """Each with the position of its node."""
        kept = enumerate(zip(self._layout.groups, self._layout.to_keep(stops), strict=True))
        return {
            (number, index): index * group.block_size // self._size
            for number, (group, indices) in kept
            for index in indices
        }

    def _plan(self, node: Node, tokens: Sequence[int]) -> list[Node]:
        return [node := node.children.setdefault(block, Node()) for block in self._blocks(tokens)]

    def _walk(self, node: Node, tokens: Sequence[int]) -> Iterator[Node]:
        for block in self._blocks(tokens):
            if (child := node.children.get(block)) is None:
                return
            yield (node := child)

    def _blocks(self, tokens: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Whole blocks only, each with the tokens after it on which it depends."""
        length = self._size + self._layout.lookahead
        return (tuple(tokens[at : at + length]) for at in range(0, len(tokens) - length + 1, self._size))
