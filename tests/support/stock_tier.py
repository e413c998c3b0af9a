"""Lets vLLM's own offloading connector run on the CPU build, with the copies that kvscope makes there."""

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from kvscope_runtime.vllm_bridge.compat.movers import PlainMover


class Worker(OffloadingWorker):
    def __init__(self, mover):
        self._mover, self._done = mover, []

    def submit_store(self, job_id, src_spec, dst_spec):
        self._mover.store(src_spec.block_ids, dst_spec.block_ids)
        return self._finish(job_id)

    def submit_load(self, job_id, src_spec, dst_spec):
        self._mover.load(dst_spec.block_ids, src_spec.block_ids)
        return self._finish(job_id)

    def get_finished(self):
        done, self._done = self._done, []
        return done

    def wait(self, job_ids):
        pass

    def _finish(self, job_id):
        self._done.append(TransferResult(job_id, True))
        return True


class Spec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return Worker(PlainMover([each.tensor for each in kv_caches.tensors], slots=self.num_chunks))
