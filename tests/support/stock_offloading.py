"""vLLM's own offloading connector and CPU manager for a stock `Rig`. Each copy ends in its own step."""

import contextlib
from unittest import mock

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.outputs import KVConnectorOutput


class StockOffloading:
    """In the place of a `Tiering`."""

    def __init__(self, *, memory):
        self._memory = memory

    @contextlib.contextmanager
    def building(self, rig, config, *, blocks):
        def get_manager(spec):
            spec.num_chunks = self._memory
            return stock(spec)

        def planned(**fields):
            groups = fields["kv_cache_groups"]
            stage = kv.KVCacheStage(1, frozenset(groups[0].layer_names))
            return unplanned(**fields, global_kv_cache_groups=groups, pipeline_stages=(stage,))

        stock, unplanned = CPUOffloadingSpec.get_manager, kv.KVCacheConfig
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"cpu_bytes_to_use": 1},
        )
        rig.compute = lambda plan: setattr(self, "_orders", plan.kv_connector_metadata)
        with (
            mock.patch.object(CPUOffloadingSpec, "get_manager", get_manager),
            mock.patch.object(kv, "KVCacheConfig", planned),
        ):
            yield

    def carry_out(self, orders, zeroed):
        pass

    def answer(self):
        loads, stores = self._orders.load_jobs, self._orders.store_jobs
        return KVConnectorOutput(
            finished_recving={job.req_id for job in loads.values() if not job.sync},
            kv_connector_worker_meta=OffloadingWorkerMetadata(dict.fromkeys([*loads, *stores], 1)),
        )
