"""A worker extension that lets the CPU build run a model's experts over several ranks.

That build lacks two collectives, and its kernel ignores which experts a rank holds. This makes up for both.
The rest is vLLM's own: its coordinator and waves, an idle rank's dummy steps, and the split of the experts.
"""

FLAGS = {"worker-extension-cls": f"{__name__}.Collectives"}


class Collectives:
    def __setattr__(self, name, value):
        object.__setattr__(self, name, value)
        if name == "model_runner" and value is not None:
            from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
            from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

            CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
            CPUUnquantizedExperts.apply = _with_own_experts(CPUUnquantizedExperts.apply)


def _with_own_experts(stock):
    def apply(self, *, topk_ids, topk_weights, expert_map, **rest):
        own = expert_map[topk_ids.long()].to(topk_ids.dtype)
        weights = topk_weights * (own >= 0)
        return stock(self, topk_ids=own.clamp(min=0), topk_weights=weights, expert_map=None, **rest)

    return apply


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
