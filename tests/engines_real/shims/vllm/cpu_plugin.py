"""What vLLM's CPU build lacks for experts and for Mooncake. Its scheduler, cache and coordinator are untouched."""

import torch
from torch import distributed


def gather_uneven(group, tensor, dim=0, sizes=None):
    """Each rank writes its rows into zeros, so that a sum holds them all."""
    if isinstance(tensor, list):
        return [gather_uneven(group, one, dim, sizes) for one in tensor]
    sizes = sizes or [len(tensor)] * group.world_size
    rows = tensor.new_zeros((sum(sizes), *tensor.shape[1:]))
    rows.split(sizes)[group.rank_in_group].copy_(tensor)
    distributed.all_reduce(rows, group=group.device_group)
    return rows


def sum_and_scatter_uneven(group, tensor, dim=0, sizes=None):
    rows = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    distributed.all_reduce(rows, group=group.device_group)
    parts = rows.split(sizes) if sizes else rows.chunk(group.world_size)
    return parts[group.rank_in_group]


def register():
    from vllm import envs
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather_uneven, sum_and_scatter_uneven
    envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"  # it starts sooner, and with one thread is safe
    torch.accelerator.current_device_index = lambda: 0  # MooncakeConnector asks, and a CPU has none
