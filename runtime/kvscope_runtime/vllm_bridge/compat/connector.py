"""The workers' half of vLLM's offloading connector, without the half that decides.

vLLM makes one of these in the scheduler and one in each worker. It lays the KV tensors out for copying,
allocates the pinned memory and brings the workers' answers back. `engine_core.tiers` decides what is copied,
and brings state back into the pool before vLLM looks it up. So vLLM never sees an external hit, and every hit
passes the one owner check.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import (
    build_offloading_config,
    get_offloading_group_ids,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.platforms import current_platform
from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from kvscope_runtime.offload.orders import Deliveries
from kvscope_runtime.vllm_bridge.compat.movers import Mover, PlainMover, VllmMover


class _Nothing(base.KVConnectorMetadata):  # type: ignore[misc]
    """Orders travel beside it, since they must be carried out before the runner hands it over."""


class _Worker(OffloadingConnectorWorker):  # type: ignore[misc]
    mover: Mover

    def _init_worker(self, kv_caches: Any) -> None:
        """Copies all of a block, whichever group has it, so that a slot keeps nothing of its last owner."""
        refs = [CanonicalKVCacheRef(at, each.page_size_bytes) for at, each in enumerate(kv_caches.tensors)]
        whole = CanonicalKVCaches(kv_caches.tensors, [refs])
        if current_platform.is_cpu():
            self.mover = PlainMover([each.tensor for each in whole.tensors], slots=self.spec.num_chunks)
        else:
            super()._init_worker(whole)
            self.mover = VllmMover(self.worker, whole)


class TierConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    # A step's copies are in order with its computation, and nothing is lost with one that is never made.
    requires_kv_delivery = has_unordered_loads = False

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.slots = self.row_bytes = self.worker_rank = 0
        self.workers: int = vllm_config.parallel_config.world_size
        self.must_wait: Callable[[Any], bool] = lambda _: False
        self.receive: Callable[[Deliveries], None] = lambda _: None
        self.deliveries: Callable[[], Deliveries | None] = lambda: None
        self._worker: _Worker | None = None
        # A group that is cached and not copied would be hit without its state.
        cached = [
            getattr(each, "kv_cache_spec", each).prefix_cacheable for each in kv_cache_config.kv_cache_groups
        ]
        self.copies_all = 0 < sum(cached) == len(get_offloading_group_ids(kv_cache_config))
        if vllm_config.cache_config.enable_prefix_caching and self.copies_all:
            # With one copy for several workers, each would have to wait for another's wipes and reads.
            config = replace(build_offloading_config(vllm_config, kv_cache_config), replicated_layout=False)
            spec = CPUOffloadingSpec(config)
            self.slots, self.row_bytes = spec.num_chunks, spec.cpu_page_size_per_worker
            self.worker_rank = config.parallel.rank % self.workers
            if role == base.KVConnectorRole.WORKER and self.slots:
                self._worker = _Worker(spec, vllm_config, kv_cache_config)

    @property
    def mover(self) -> Mover | None:
        return getattr(self._worker, "mover", None)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> Any:
        return OffloadingConnector.get_required_kvcache_layout(vllm_config)

    def register_kv_caches(self, kv_caches: Any) -> None:
        if self._worker is not None:
            self._worker.register_kv_caches(kv_caches)

    def build_connector_worker_meta(self) -> Deliveries | None:
        return self.deliveries()

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        """None has vLLM pass the request over in this step."""
        return None if self.must_wait(request) else 0, False

    def build_connector_meta(self, scheduler_output: Any) -> _Nothing:
        return _Nothing()

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.kv_connector_worker_meta is not None:
            self.receive(connector_output.kv_connector_worker_meta)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return False, None

    def shutdown(self) -> None:
        if (mover := self.mover) is not None:
            mover.shutdown()

    def _unused(self, *args: Any, **kwargs: Any) -> None:
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = _unused
