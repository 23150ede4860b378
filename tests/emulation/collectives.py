"""Collectives on the emulated device: gloo moves the bytes, and NCCL's demands are checked."""

import functools

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from tests.emulation import streams
from tests.emulation.memory import HOST, alias
from tests.emulation.operators import each_tensor

BACKEND = "emulated_nccl"
"""Takes device tensors only, on connections of its own: ranks that disagree on the device hang."""

_DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_BITWISE = {int(op) for op in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)}
_OPERATORS = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "barrier", "send", "recv_"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "gather_", "scatter_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    *("alltoall_", "alltoall_base_"),
)
# gloo copies a GPU's tensors to the host for all the others. These refuse them, or crash.
_HOST_ONLY_IN_GLOO = {"send", "recv_", "allreduce_coalesced_", "allgather_into_tensor_coalesced_"}


def _message(tensor):
    if tensor.is_cpu:
        raise ValueError("Tensors must be CUDA and dense")
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype not in _DTYPES:
        raise TypeError(
            f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}"
        )
    host = alias(tensor)
    host.source = tensor  # NCCL's process group also keeps a message alive
    return host


def _host_group(op, boxed):
    """A group that carries host tensors over this group's backend for the device."""
    group = dist.ProcessGroup.unbox(boxed)
    device = torch.device(streams.NAME)
    if device not in group._device_types:
        if op.overloadpacket.__name__ in _HOST_ONLY_IN_GLOO:
            raise RuntimeError(f"gloo takes no tensor of a GPU in {op}")
        return boxed
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    twin._register_backend(HOST, dist.ProcessGroup.BackendType.GLOO, group._get_backend(device))
    return twin.boxed()


def _collective(op, *args, **kwargs):
    def convert(argument, value):
        if argument.name == "process_group":
            return _host_group(op, value)
        if argument.name == "reduce_op" and value.op() in _BITWISE:
            raise ValueError("Cannot use a bitwise ReduceOp with NCCL")
        return each_tensor(_message, value)

    host_args = [convert(*pair) for pair in zip(op._schema.arguments, args, strict=False)]
    streams.current_stream().run()
    result = op(*host_args, **kwargs)
    if not isinstance(result, tuple):
        return result
    if op is not torch.ops.c10d.allreduce_.default:
        return args[0], result[1]
    # DistributedDataParallel takes its gradients from the future, so that must hold device tensors.
    dist.Work.unbox(result[1]).wait()
    future = torch.futures.Future()
    future.set_result(args[0])
    return args[0], _create_work_from_future(future).boxed()


def register(library):
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=[streams.NAME])
    for name in _OPERATORS:
        kernel = functools.partial(_collective, getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, "PrivateUse1", allow_override=True)
