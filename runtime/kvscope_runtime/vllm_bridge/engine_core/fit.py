"""Whether kvscope's hooks fit this vLLM, this configuration and this model's cache layout.

vLLM's scheduler is no public interface. Every part of it that the bridge touches is listed here and checked
at start, so that a version that has moved one refuses to start and does not serve unprotected.
"""

import inspect
from functools import reduce
from typing import Any

import vllm
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from kvscope_runtime.cache.scoped import ADAPTIVE_EVICTION, BUDGETS, PUBLIC_PREFIXES

_POOL = "kv_cache_manager.block_pool"

_HOOKS: dict[str, tuple[str, ...]] = {
    # From the scheduler: a path, and for a method the names of its first parameters.
    "_enqueue_waiting_request": ("request",),
    "_preempt_request": ("request", "timestamp"),
    "_free_request": ("request",),
    "deferred_waiting": (),
    "defer_block_free": (),
    "hash_block_size": (),
    "num_lookahead_tokens": (),
    "num_spec_tokens": (),
    "reset_preempted_req_ids": (),
    "waiting.remove_requests": ("requests",),
    "kv_cache_manager.free": ("request",),
    "kv_cache_manager.get_computed_blocks": ("request",),
    "kv_cache_manager.prefix_cache_lookup_enabled": ("request",),
    "kv_cache_manager.record_prefix_cache_stats": ("request", "num_hits"),
    "kv_cache_manager.empty_kv_cache_blocks": (),
    "kv_cache_manager.coordinator.single_type_managers": (),
    "kv_cache_manager.coordinator.allocate_new_blocks": (
        "request_id",
        "num_tokens",
        "num_tokens_main_model",
        "num_encoder_tokens",
    ),
    f"{_POOL}.evict_blocks": ("block_ids",),
    f"{_POOL}.free_blocks": ("ordered_blocks",),
    f"{_POOL}.get_new_blocks": ("num_blocks",),
    f"{_POOL}.touch": ("blocks",),
    f"{_POOL}.free_block_queue.append_n": ("blocks",),
    f"{_POOL}.free_block_queue.num_free_blocks": (),
    f"{_POOL}.free_block_queue.popleft_n": ("n",),
    f"{_POOL}.free_block_queue.prepend_n": ("blocks",),
    f"{_POOL}.free_block_queue.remove": ("block",),
}

_GROUP_HOOKS: dict[str, tuple[str, ...]] = {
    "allocate_new_blocks": ("request_id", "num_tokens", "num_tokens_main_model"),
    "num_cached_block": (),
    "req_to_blocks": (),
}

_QUEUE_METHODS = {
    # `blocks.ManagedBlocks` stands in for these,
    *("append_n", "popleft_n", "prepend_n", "remove", "reset_cached_head"),
    # and plain full attention without a connector never calls these.
    *("append", "get_all_free_blocks", "insert_before_cached", "iter_blocks_after", "popleft"),
}


class DoesNotFit(RuntimeError):
    pass


def check_config(vllm_config: Any) -> None:
    if vllm_config.diffusion_config is not None:
        raise DoesNotFit(
            "A diffusion model needs vLLM's own diffusion scheduler, so kvscope cannot serve it."
        )
    if vllm_config.parallel_config.data_parallel_size > 1:
        raise DoesNotFit("kvscope keeps one cache for each pod. Use `replicas` in place of data parallelism.")
    if vllm_config.kv_transfer_config is not None or vllm_config.ec_transfer_config is not None:
        raise DoesNotFit(
            "A KV or EC connector would move state past kvscope's checks. Remove it from the engine."
        )


def check_hooks(scheduler: Any, base: type) -> None:
    """`base` is vLLM's own class, whose methods the subclass may have hidden."""
    missing = [path for path, parameters in _HOOKS.items() if not _has(scheduler, base, path, parameters)]
    if not missing:
        queue = type(scheduler.kv_cache_manager.block_pool.free_block_queue)
        missing = [
            f"free_block_queue.{name}" for name in vars(queue).keys() - _QUEUE_METHODS if name[0] != "_"
        ]
    if not missing and is_plain(scheduler):
        [group] = scheduler.kv_cache_manager.coordinator.single_type_managers
        missing = [
            path
            for path, parameters in _GROUP_HOOKS.items()
            if not _has(group, type(group), path, parameters)
        ]
    if missing:
        raise DoesNotFit(
            f"kvscope's hooks do not fit vLLM {vllm.__version__}, whose scheduler differs in "
            f"{', '.join(missing)}. Use an engine image of vLLM 0.32 to 0.35, or a newer kvscope runtime."
        )


def is_plain(scheduler: Any) -> bool:
    """One group of full attention: each block of a prompt is one block of the pool, to the end."""
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    return (
        len(managers) == 1
        and type(managers[0]) is FullAttentionManager
        and managers[0].block_size == scheduler.block_size == scheduler.hash_block_size
        and not scheduler.defer_block_free
    )


def disabled_features(scheduler: Any) -> dict[str, str]:
    manager = scheduler.kv_cache_manager
    if not is_plain(scheduler):
        layout = sorted({type(one).__name__ for one in manager.coordinator.single_type_managers})
        reason = (
            f"The model's cache is not one group of full attention ({', '.join(layout)}), so vLLM's own "
            "eviction applies. Where sliding-window and full layers are mixed, the engine argument "
            "--disable-hybrid-kv-cache-manager makes it one group."
            if layout
            else "The model has no KV cache."
        )
        return dict.fromkeys((BUDGETS, PUBLIC_PREFIXES, ADAPTIVE_EVICTION), reason)
    if not manager.enable_caching:
        return dict.fromkeys(
            (PUBLIC_PREFIXES, ADAPTIVE_EVICTION), "vLLM does not cache this model's prefixes."
        )
    if getattr(scheduler, "use_eagle", False) or getattr(scheduler, "num_hash_lookahead_tokens", 0):
        return {
            PUBLIC_PREFIXES: "With this kind of speculative decoding, a block's state depends on the private "
            "tokens that follow it. Turn speculative decoding off to share public prefixes."
        }
    return {}


def _has(subject: Any, base: type, path: str, parameters: tuple[str, ...]) -> bool:
    try:
        overridden = hasattr(type(subject), path)
        found = reduce(getattr, path.split("."), base if overridden else subject)
    except AttributeError:
        return False
    if not parameters:
        return True
    names = [name for name in inspect.signature(found).parameters if name != "self"]
    return tuple(names[: len(parameters)]) == parameters
