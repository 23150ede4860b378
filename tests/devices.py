"""Runs tests that name no device on the one that `pytest --device` picks.

Tables, dense layers and the tensors that a test makes go there. The package, torch and Megatron
still get host tensors when they name no device, as they do after a user's `model.cuda()`. So does
a test's code that runs inside backward.
"""

import contextlib
import io
import pickle
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils._device import DeviceContext, _device_constructors

NAMES = "cpu", "cuda", "emulated"
CPU = torch.device("cpu")

_RANDOM = {torch.rand, torch.randn, torch.randint, torch.randperm}
_EMULATION, _EMULATED_GPUS = "tests.emulation.", 3
_current = CPU


def current():
    """The device under test in this process."""
    return _current


def start(name, rank=0):
    """Gets this process's device of that kind ready. Ranks share GPUs if there are too few."""
    if name == "cpu":
        return CPU
    if name == "emulated":
        from tests.emulation.device import install

        install()
        return torch.device(name, 0)
    torch.cuda.set_device(index := rank % torch.cuda.device_count())
    return torch.device(name, index)


def backend(name, ranks):
    """NCCL refuses two ranks on one GPU. Emulation has its twin, as if on a few GPUs."""
    if name == "emulated" and ranks <= _EMULATED_GPUS:
        from tests.emulation.device import BACKEND

        return BACKEND
    nccl = name == "cuda" and dist.is_nccl_available() and ranks <= torch.cuda.device_count()
    return "nccl" if nccl else "gloo"


def require_a_gpu_each(ranks):
    """Megatron's sends and coalesced gathers take CUDA tensors only through NCCL."""
    if _current.type == "cuda" and backend("cuda", ranks) != "nccl":
        pytest.skip(f"Megatron needs {ranks} GPUs here, and NCCL")


@contextlib.contextmanager
def under_test(device, *, default=True):
    """Within the block it is `current()`, and with `default` also torch's default device."""
    global _current
    with contextlib.ExitStack() as stack:
        if default and device != CPU:
            state = torch._GLOBAL_DEVICE_CONTEXT  # all that older versions of torch look at
            stack.callback(setattr, state, "device_context", getattr(state, "device_context", None))
            state.device_context = mode = _ForTests(device)
            stack.enter_context(mode)
        before, _current = _current, device
        try:
            yield
        finally:
            _current = before


class _ForTests(DeviceContext):
    """Random numbers come from the CPU's generators, so that all devices get the same data."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in _device_constructors() and kwargs.get("device") is None and _called_by_a_test():
            if func in _RANDOM:
                requires_grad = kwargs.pop("requires_grad", False)
                return func(*args, **kwargs).to(self.device).requires_grad_(requires_grad)
            kwargs["device"] = self.device
        elif func in _INITIALISERS and "tensor" in kwargs and kwargs.get("generator") is None:
            tensor = kwargs.pop("tensor")
            tensor.detach().copy_(func(torch.empty_like(tensor, device=CPU), **kwargs))
            return tensor
        return func(*args, **kwargs)


_INITIALISERS = {torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.kaiming_uniform_}


def _called_by_a_test():
    frame = sys._getframe(1)
    # Emulation wraps the factories.
    while frame.f_code.co_name == "__torch_function__" or _module(frame) == _EMULATION + "device":
        frame = frame.f_back
    caller = _module(frame)
    foreign = caller.startswith(("torch", "megatron", _EMULATION)) and ".test_" not in caller
    return not foreign or caller.startswith("torch.nn.modules")


def _module(frame):
    return frame.f_globals.get("__name__", "")


def dumps(value):
    """A pickle whose device tensors load on the reader's default device, not on the writer's."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and value.device.type in NAMES[1:]:
            return _arrive, (value.detach().cpu(), value.requires_grad)
        return NotImplemented


def _arrive(tensor, requires_grad):
    return tensor.to(torch.get_default_device()).requires_grad_(requires_grad)
