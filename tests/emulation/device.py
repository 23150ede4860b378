"""A torch device named "emulated", which lies in host memory and is as strict as CUDA."""

import contextlib
import functools
import types
import warnings
from pathlib import Path

import torch
from torch.utils import _device, backend_registration

from megatron_dynemb.kernels import library
from tests.emulation import build, collectives, memory, native, operators, streams
from tests.emulation.collectives import BACKEND
from tests.emulation.streams import NAME, launches, operations, waits

__all__ = ["BACKEND", "NAME", "add_device", "install", "launches", "operations", "shuffle", "waits"]

_MEMORY = 4 << 30
_libraries = []  # torch drops a library's kernels with the library


def install(kernels=None):
    """Adds the device to this process for good, and returns it.

    Its kernels are csrc/cuda, unless the first call gives the path of another build.
    """
    device = add_device()
    if NAME not in library.ACCELERATORS:
        library.ACCELERATORS[NAME] = native.load(kernels or build.module()).module
    return device


def shuffle(seed):
    """Picks the order in which the kernels' threads run from here on."""
    native.load(Path(library.ACCELERATORS[NAME].__file__)).shuffle(seed)


@functools.cache
def add_device():
    """The device alone, without kernels."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _device_module())
    _libraries.extend(torch.library.Library(name, "IMPL") for name in ("aten", "_", "c10d"))
    with warnings.catch_warnings(action="ignore"):  # of overriding kernels
        operators.register(*_libraries[:2])
        collectives.register(_libraries[2])
    _add_pinned_memory()
    _add_storages()
    # Autograd starts its device threads at the first backward, which may have been already.
    torch.autograd.set_multithreading_enabled(False)
    return torch.device(NAME, 0)


def _device_module():
    """What `torch.cuda` is for CUDA."""
    module = types.ModuleType(f"torch.{NAME}")
    for name in ("Stream", "Event", "stream", "current_stream", "default_stream", "synchronize"):
        setattr(module, name, getattr(streams, name))
    generator = operators.generator
    vars(module).update(
        device=lambda device: contextlib.nullcontext(),
        set_device=lambda device: None,
        current_device=lambda: 0,
        device_count=lambda: 1,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        memory_allocated=lambda device=None: sum(memory.on_device.values()),
        memory_reserved=lambda device=None: sum(memory.on_device.values()),
        mem_get_info=lambda device=None: (_MEMORY - sum(memory.on_device.values()), _MEMORY),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # As on CUDA, a seed gives other numbers than on the host.
        manual_seed_all=lambda seed: generator.manual_seed(seed ^ 0x5EED),
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
    )
    return module


def _add_pinned_memory():
    """A backend in Python cannot give torch a pinned allocator, so the factories are wrapped."""
    _device._device_constructors()  # caches the real ones, by which a default device works

    def pinning(factory, fresh):
        @functools.wraps(factory)
        def make(*args, pin_memory=False, **kwargs):
            tensor = factory(*args, **kwargs)
            if not pin_memory:
                return tensor
            if not tensor.is_cpu:
                raise RuntimeError("Only dense CPU tensors can be pinned")
            return memory.pin(memory.scribble(tensor) if fresh else tensor)

        return make

    for name in ("empty", "empty_like", "zeros", "tensor"):
        setattr(torch, name, pinning(getattr(torch, name), name.startswith("empty")))
    torch.Tensor.pin_memory = memory.pin
    torch.Tensor.is_pinned = memory.is_pinned
    torch.Tensor.record_stream = memory.record_stream


def _add_storages():
    """Nor can it give a device allocator, which `deepcopy` and `torch.load` call directly."""
    clone = torch.UntypedStorage.clone

    def on_device(storage):
        return memory.new_storage(storage.nbytes(), torch.device(NAME, 0)).copy_(storage)

    torch.UntypedStorage.clone = lambda s: on_device(s) if s.device.type == NAME else clone(s)
    torch.serialization.register_package(
        0, lambda storage: None, lambda s, place: on_device(s) if place.startswith(NAME) else None
    )
