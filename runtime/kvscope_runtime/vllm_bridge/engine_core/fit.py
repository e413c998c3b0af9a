"""What kvscope can do with this configuration and this model's cache layout."""

from collections.abc import Mapping
from typing import Any

from vllm.v1.core import single_type_kv_cache_manager as kinds

from kvscope_runtime.cache.layout import Group, Kind, Layout
from kvscope_runtime.contract.features import ADAPTIVE_EVICTION, BUDGETS, EXPIRY, PUBLIC_PREFIXES
from kvscope_runtime.vllm_bridge.compat import tier_settings
from kvscope_runtime.vllm_bridge.compat.hooks import FREE_LIST
from kvscope_runtime.vllm_bridge.compat.patches import DoesNotFit, Patches

_TAIL_ONLY = "DFlashSlidingWindowManager"
# By exact name, since a subclass may keep other blocks.
_KINDS: dict[str, Kind] = {
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    _TAIL_ONLY: "window",
    "ChunkedLocalAttentionManager": "chunk",
    "MambaManager": "state",
    "CircularBufferManager": "scratch",
}
_NO_CACHING = "vLLM does not cache this model's prefixes."


def check_config(vllm_config: Any) -> None:
    if vllm_config.diffusion_config is not None:
        raise DoesNotFit(
            "A diffusion model needs vLLM's own diffusion scheduler, so kvscope cannot serve it."
        )
    if tier_settings.has_foreign_connector(vllm_config) or vllm_config.ec_transfer_config is not None:
        raise DoesNotFit(
            "A KV or EC connector would move state past kvscope's checks. Remove it from the engine."
        )


def layout_of(scheduler: Any, patches: Patches) -> Layout:
    """A group that kvscope does not know counts as full attention, which no group is larger than."""
    size, managers = scheduler.block_size, _managers(scheduler)
    try:
        lookahead = getattr(scheduler, "num_hash_lookahead_tokens", None)
        if lookahead is None:  # In 0.32, hashes do not cover it.
            lookahead = scheduler.num_prefill_lookahead
        groups = tuple(_group(scheduler, number, manager) for number, manager in enumerate(managers))
    except AttributeError as error:
        patches.give_up(FREE_LIST, f"the cache's layout cannot be read: {error}")
        return Layout(size, tuple(Group("full", manager.block_size) for manager in managers))
    return Layout(size, groups, lookahead, size * getattr(scheduler, "use_eagle_block_drop", False))


def is_plain(scheduler: Any) -> bool:
    """One group of full attention: each block of a prompt is one block of the pool, to the end."""
    managers = _managers(scheduler)
    return (
        len(managers) == 1
        and type(managers[0]) is kinds.FullAttentionManager
        and managers[0].block_size == scheduler.block_size == scheduler.hash_block_size
    )


def why_unmanaged(scheduler: Any) -> str | None:
    """Why vLLM's own free list must stay."""
    names = {type(manager).__name__ for manager in _managers(scheduler)}
    if not names:
        return "The model has no KV cache."
    if unknown := sorted(names - _KINDS.keys()):
        return f"kvscope does not know this model's {', '.join(unknown)}, so vLLM's own eviction applies."
    if not (scheduler.kv_cache_manager.enable_caching or is_plain(scheduler)):
        return _NO_CACHING
    return "vLLM frees this engine's blocks late." if scheduler.defer_block_free else None


def disabled_features(scheduler: Any) -> dict[str, str]:
    if reason := why_unmanaged(scheduler):
        return dict.fromkeys((BUDGETS, PUBLIC_PREFIXES, ADAPTIVE_EVICTION, EXPIRY), reason)
    if not scheduler.kv_cache_manager.enable_caching:
        return dict.fromkeys((PUBLIC_PREFIXES, ADAPTIVE_EVICTION), _NO_CACHING)
    if any(type(manager).__name__ == _TAIL_ONLY for manager in _managers(scheduler)):
        return {PUBLIC_PREFIXES: "This drafter keeps only a prompt's tail. Use another speculative method."}
    if getattr(scheduler, "prefix_replay_tokens", 0):
        return {
            PUBLIC_PREFIXES: "This model runs the end of each hit again, over blocks that would be shared."
        }
    return {}


def why_no_tiers(scheduler: Any, disabled: Mapping[str, str]) -> str | None:
    """Tiers rest on kvscope's free list and on zeroing, as expiry does."""
    if reason := disabled.get(EXPIRY):
        return reason
    if not scheduler.kv_cache_manager.enable_caching:
        return _NO_CACHING
    if not (scheduler.connector and scheduler.connector.copies_all):
        return "vLLM cannot offload all of this model's layers."
    if not scheduler.connector.slots:
        return "The memory tier is smaller than one block of this model. Raise cache.offload.memory."
    return None


def _managers(scheduler: Any) -> Any:
    return scheduler.kv_cache_manager.coordinator.single_type_managers


def _group(scheduler: Any, number: int, manager: Any) -> Group:
    size, kind = manager.block_size, _KINDS.get(type(manager).__name__, "full")
    if kind == "state":
        drafts = manager.num_speculative_blocks
        # The state that a step reads, one that it keeps on its way, and what each step in flight writes.
        return Group(
            kind, size, most=2 + scheduler.vllm_config.max_concurrent_batches + drafts, drafts=drafts
        )
    if kind in ("full", "scratch"):
        return Group(kind, size) if kind == "full" else Group(kind, size, most=1)
    # From 0.35 a group has these itself, and before that its spec.
    described = scheduler.kv_cache_config.kv_cache_groups[number]
    params = manager.manager_config.params if hasattr(manager, "manager_config") else described.kv_cache_spec
    span = params.sliding_window if kind == "window" else params.attention_chunk_size
    held = span + scheduler.vllm_config.max_in_flight_tokens + scheduler.num_lookahead_tokens
    is_cached = getattr(described, "kv_cache_spec", described).prefix_cacheable
    return Group(kind if is_cached else "scratch", size, span, most=-(-held // size) + 1)
