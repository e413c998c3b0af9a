"""What the gate needs of an engine. `vllm_bridge` provides it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kvscope_runtime.contract.engine import CachePolicy, CacheStats, Stamp
from kvscope_runtime.gate.access.call import Call
from kvscope_runtime.gate.access.errors import Refusal


class EngineError(Exception):
    """The engine turned down one adapter or prompt, and goes on serving."""


class Unusable(EngineError):
    """Trying again on this engine would give the same answer."""


class Computed(NamedTuple):
    cached_tokens: int
    """As vLLM itself counts them."""
    explained: bool
    """Whether an outcome came back."""


class Engine(Protocol):
    """Each method acts on every data-parallel rank, unless it takes one."""

    ranks: int
    max_model_len: int
    generates: bool
    caches_prefixes: bool

    async def configure(self, policy: CachePolicy) -> None: ...

    async def stats(self) -> CacheStats: ...

    async def erase(self) -> set[str]:
        """Starts to overwrite what is retired and free. Returns the `retired_names` that still need it."""

    async def settle(self) -> None:
        """Returns when every device has overwritten what `erase` no longer names."""

    async def load_adapter(self, digest: str, folder: Path) -> None: ...

    async def unload_adapter(self, digest: str) -> None: ...

    async def render(self, opening: dict[str, Any], *, user: str) -> Sequence[int]:
        """The tokens of that chat request, with the user's message added."""

    async def compute(self, tokens: Sequence[int], stamp: Stamp | None, *, rank: int) -> Computed:
        """Runs a prompt of the runtime's own."""

    def cut(self, call: Call, refusal: Refusal) -> None:
        """Ends the call's engine requests, so that its stream closes with the refusal."""
