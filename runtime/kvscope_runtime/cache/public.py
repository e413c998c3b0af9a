"""Public prefixes: which are wanted, which are pinned, and how much of a prompt they cover.

Pinned blocks form a tree for each adapter revision, keyed by each block's tokens. Nothing is keyed by a
prefix's name, so a prefix that changes can never be served with its old state, and prefixes that start alike
share blocks. Only the runtime's own warming request adds to the tree.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvscope_runtime.contract.engine import PublicTokens

State = Literal["cold", "pinned", "too-large", "too-short"]


@dataclass(slots=True, eq=False)
class Node:
    block: int | None = None
    """None until it is warmed."""
    hash: Hashable = field(default=None, repr=False)
    """What the block is cached under."""
    lora: str = ""
    """vLLM's name for the adapter that computed it."""
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict, repr=False)


class PublicPrefixes:
    def __init__(self, block_size: int) -> None:
        self.planned = 0
        """Blocks that will be pinned when every prefix that fits is warm."""
        self.version = 0
        """Rises whenever `match` might give another answer."""
        self._block_size = block_size
        self._roots: dict[str, Node] = {}
        self._paths: dict[str, list[Node]] = {}
        self._refused: dict[str, State] = {}

    def __bool__(self) -> bool:
        return bool(self._paths)

    def configure(self, prefixes: Sequence[PublicTokens], *, room: int) -> list[int]:
        """Plans the prefixes that fit in `room` blocks, in order. Returns the blocks to unpin."""
        self.version += 1
        old_roots, were_pinned = self._roots, self.pinned()
        self._roots, self._paths, self._refused, self.planned = {}, {}, {}, 0
        for prefix in prefixes:
            root = self._roots.setdefault(prefix.adapter_revision, Node())
            whole = len(prefix.tokens) // self._block_size
            more = whole - len(list(self._walk(root, prefix.tokens)))
            if not whole:
                self._refused[prefix.key] = "too-short"
            elif self.planned + more > room:
                self._refused[prefix.key] = "too-large"
            else:
                self.planned += more
                self._paths[prefix.key] = self._plan(root, prefix.tokens)
                old_path = self._walk(old_roots.get(prefix.adapter_revision, Node()), prefix.tokens)
                for node, old in zip(self._paths[prefix.key], old_path, strict=False):
                    node.block, node.hash, node.lora = old.block, old.hash, old.lora
        return sorted(were_pinned - self.pinned())

    def match(self, tokens: Sequence[int], *, adapter_revision: str, lora: str) -> list[Node]:
        """The pinned blocks with which `tokens` start."""
        path = []
        for node in self._walk(self._roots.get(adapter_revision, Node()), tokens):
            if node.block is None or node.lora != lora:
                break
            path.append(node)
        return path

    def to_warm(self, key: str, tokens: Sequence[int], *, adapter_revision: str) -> list[Node]:
        """The prefix's blocks, if it is wanted and `tokens` really start with it; otherwise none."""
        path = self._paths.get(key, [])
        walked = list(self._walk(self._roots.get(adapter_revision, Node()), tokens))
        return path if walked[: len(path)] == path else []

    def chill(self) -> list[int]:
        """Makes every prefix cold, and returns the blocks to unpin."""
        self.version += 1
        blocks = sorted(self.pinned())
        for path in self._paths.values():
            for node in path:
                node.block = None
        return blocks

    def pinned(self) -> set[int]:
        return {node.block for path in self._paths.values() for node in path if node.block is not None}

    def states(self) -> dict[str, State]:
        return self._refused | {
            key: "cold" if path[-1].block is None else "pinned" for key, path in self._paths.items()
        }

    def _plan(self, node: Node, tokens: Sequence[int]) -> list[Node]:
        return [node := node.children.setdefault(block, Node()) for block in self._blocks(tokens)]

    def _walk(self, node: Node, tokens: Sequence[int]) -> Iterator[Node]:
        for block in self._blocks(tokens):
            if (child := node.children.get(block)) is None:
                return
            yield (node := child)

    def _blocks(self, tokens: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Whole blocks only."""
        return zip(*[iter(tokens)] * self._block_size, strict=False)
