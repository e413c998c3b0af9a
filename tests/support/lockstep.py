"""A worker extension that lets the CPU build run a model's experts over several ranks.

That build lacks two collectives, which are supplied here. The rest is vLLM's own: its coordinator and waves,
the dummy steps of an idle rank, and the split of the experts.
"""

FLAGS = {"worker-extension-cls": f"{__name__}.Collectives"}


class Collectives:
    def __setattr__(self, name, value):
        object.__setattr__(self, name, value)
        if name == "model_runner" and value is not None:
            from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

            CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv


def _exchange(communicator, value):
    import torch

    values = [None] * communicator.world_size
    torch.distributed.all_gather_object(values, value, group=communicator.cpu_group)
    return values


def _all_gatherv(self, tensors, dim=0, sizes=None):
    import torch

    if not isinstance(tensors, list):
        return _all_gatherv(self, [tensors], dim)[0]
    ranks = _exchange(self, [tensor.clone() for tensor in tensors])
    return [torch.cat(parts, dim) for parts in zip(*ranks, strict=True)]


def _reduce_scatterv(self, tensor, dim=0, sizes=None):
    return sum(_exchange(self, tensor.clone())).split(sizes, dim)[self.rank_in_group]
