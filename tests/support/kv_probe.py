"""A user's own worker extension, by which tests read the live engine's KV tensors."""

import os
import threading
from pathlib import Path

FLAGS = {"worker-extension-cls": f"{__name__}.Probe"}
_PIPE = "kv-probe"


class Probe:
    def __setattr__(self, name, value):
        object.__setattr__(self, name, value)
        if name != "model_runner":
            return
        pipe = Path(os.environ["TMPDIR"], f"{_PIPE}-{self.parallel_config.data_parallel_index}")
        if not pipe.exists():
            os.mkfifo(pipe)
            threading.Thread(target=_serve, args=(self, pipe), daemon=True).start()


def _serve(worker, pipe):
    import torch

    while True:
        with pipe.open("wb") as reader:
            pipe.unlink()  # Or this reader could be served twice.
            os.mkfifo(pipe)
            cache = worker.model_runner.kv_caches[0]
            whole = torch.empty(0, dtype=torch.uint8, device=cache.device).set_(cache.untyped_storage())
            reader.write(whole.cpu().numpy().tobytes())
            if copies := worker.kvscope_zeroer._copies:
                reader.writelines(each.numpy().tobytes() for each in copies._mover.host)


def kv_bytes(pod, rank=0):
    """The one allocation in which vLLM keeps all layers, and then the memory tier."""
    return (pod.folder / "tmp" / f"{_PIPE}-{rank}").read_bytes()


PLANTING = {"worker-extension-cls": f"{__name__}.Planter"}
PLANT = "plant"


class Planter:
    """While the file `PLANT` exists, a hit gets the checkpoint of the hit before it, with its own chain."""

    def __setattr__(self, name, value):
        object.__setattr__(self, name, value)
        if name != "model_runner" or value is None:
            return
        _keep_adapters_off_experts()
        stock, before = value.execute_model, []

        def execute_model(scheduler_output, *args, **kwargs):
            for request in scheduler_output.scheduled_new_reqs:
                whole = request.num_computed_tokens // value.cache_config.block_size
                # Only a group that keeps checkpoints has the null block at its start.
                own = [
                    block for table in request.block_ids if not table[0] for block in table[:whole] if block
                ]
                if own and Path(os.environ["TMPDIR"], PLANT).exists():
                    for view in self.kvscope_zeroer._views:
                        view[:, own] = view[:, before]
                before[:] = own or before
            return stock(scheduler_output, *args, **kwargs)

        value.execute_model = execute_model


def _keep_adapters_off_experts():
    """With adapters on, vLLM runs experts in Triton, which a CPU lacks, even if no adapter may touch them."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)
