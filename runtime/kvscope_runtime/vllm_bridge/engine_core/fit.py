"""What kvscope can do with this configuration and this model's cache layout."""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from kvscope_runtime.contract.features import ADAPTIVE_EVICTION, BUDGETS, PUBLIC_PREFIXES
from kvscope_runtime.vllm_bridge.compat.patches import DoesNotFit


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
