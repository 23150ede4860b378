"""Lets a whole program that is written for CUDA run on the emulated device.

    python -m tests.emulation.as_cuda GPUS MODULE [ARGUMENT ...]

runs a module as `python -m` would, on a machine that seems to have that many GPUs. Megatron then
takes its GPU path, with the dense weights and optimizer state on the device beside the tables.
"""

import functools
import os
import runpy
import sys

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import filesystem

from tests.emulation import device as emulation

GPUS = "DYNEMB_EMULATED_GPUS"
"""Tells the processes that the program spawns, which import this module again."""


def pose_as_cuda(gpus):
    """Points `torch.cuda`, the name "cuda" and the backend "nccl" at the emulated device."""
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Megatron compiles small functions
    import torch._dynamo  # it looks at the real torch.cuda as it loads

    device = emulation.install()
    ours = torch.get_device_module(device)
    for name in (
        *("Stream", "Event", "stream", "current_stream", "default_stream", "synchronize"),
        *("current_device", "is_available", "get_rng_state", "set_rng_state"),
    ):
        setattr(torch.cuda, name, getattr(ours, name))

    def set_device(index):
        if not 0 <= index < gpus:
            raise RuntimeError("CUDA error: invalid device ordinal")

    torch.cuda.set_device, torch.cuda.device_count = set_device, lambda: gpus
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_name = lambda device=None: "the emulated device"
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, _redirected(getattr(torch, name), device))
    torch.Tensor.type = _type_named_cuda
    torch.Tensor.cuda = lambda self, *args, **kwargs: self.to(device)
    torch.nn.Module.to = _keeping_attributes(torch.nn.Module.to)
    filesystem._get_available_device_type = lambda: emulation.NAME
    init_process_group = dist.init_process_group

    def init_with_nccls_twin(backend, **options):
        if backend == "nccl" and options["world_size"] > gpus:
            raise RuntimeError("NCCL error: Duplicate GPU detected")
        init_process_group(emulation.BACKEND if backend == "nccl" else backend, **options)

    dist.init_process_group = init_with_nccls_twin


def _type_named_cuda(tensor, *args, **kwargs):
    """Megatron's optimizers accept a tensor only if its type is named `torch.cuda.*`."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace(emulation.NAME, "cuda") if isinstance(result, str) else result


def _keeping_attributes(move):
    """A parameter that moves to CUDA stays the same object, with the marks that Megatron put on it.

    For other devices torch makes a new one.
    """

    def to(module, *args, **kwargs):
        marks = [vars(parameter) for parameter in module.parameters()]
        for parameter, its in zip(move(module, *args, **kwargs).parameters(), marks, strict=True):
            vars(parameter).update(its)
        return module

    return to


def _redirected(factory, device):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = device
        return factory(*args, **kwargs)

    return make


if __name__ == "__main__":
    os.environ[GPUS], *sys.argv = sys.argv[1:]
    pose_as_cuda(int(os.environ[GPUS]))
    runpy.run_module(sys.argv[0], run_name="__main__")
elif __name__ == "__mp_main__":
    pose_as_cuda(int(os.environ[GPUS]))
