"""The tiers that the operator has given this pod. Each of vLLM's processes inherits the variables."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from kvscope_runtime.contract import pod
from kvscope_runtime.offload.survey import VERSION_DIGITS
from kvscope_runtime.vllm_bridge.compat import wire


class DiskSettings(NamedTuple):
    folder: Path
    """This version's."""
    size: int


def memory_bytes() -> int:
    return int(os.environ.get(pod.ENV_MEMORY_TIER) or 0)


def disk() -> DiskSettings | None:
    if not (size := int(os.environ.get(pod.ENV_DISK_TIER) or 0)):
        return None
    version = os.environ[pod.ENV_IDENTITY].rpartition(":")[2][:VERSION_DIGITS]
    return DiskSettings(Path(os.environ[pod.ENV_DISK_TIER_DIR], version), size)


def transfer_config(engine_bytes: int) -> Any:
    from vllm.config import KVTransferConfig

    return KVTransferConfig(
        kv_connector=wire.CONNECTOR,
        kv_connector_module_path=wire.CONNECTOR_MODULE,
        # As a consumer, vLLM would take media embeddings from callers, and free blocks late.
        kv_role="kv_producer",
        kv_connector_extra_config={"cpu_bytes_to_use": engine_bytes},
    )


def has_foreign_connector(vllm_config: Any) -> bool:
    config = vllm_config.kv_transfer_config
    return config is not None and getattr(config, "kv_connector_module_path", None) != wire.CONNECTOR_MODULE
