"""CPU mode: lets unmodified Megatron-Core run on CPU tensors and gloo.

Megatron names CUDA directly, so the few parts of torch that it reaches are pointed at the CPU.
``torch.cuda.is_available()`` keeps telling the truth.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange")
_enabled = False


def enable_cpu() -> None:
    """Make stock Megatron-Core run on the CPU, for the rest of this process.

    Call it on every rank before building a model. A second call does nothing.
    """
    global _enabled
    if _enabled:
        return
    # Both look at the real torch while they load, so they load before anything is replaced.
    import megatron.core  # noqa: F401
    import torch._dynamo  # noqa: F401

    _place_tensors_on_cpu()
    _make_streams_synchronous()
    _use_cpu_generator()
    _run_fused_functions_eagerly()
    _route_experts_without_transformer_engine()
    _enabled = True


def _replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        device = kwargs.get("device")
        if device is not None and str(device).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _type_named_cuda(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Megatron's optimizers accept a tensor only if its type is named ``torch.cuda.*``."""
    if isinstance(dtype, str):  # Keeps `x.type(y.type())` working.
        dtype = dtype.replace("torch.cuda.", "torch.")
    result = torch._C.TensorBase.type(self, dtype, *args, **kwargs)
    if isinstance(result, str) and self.is_cpu:
        return result.replace("torch.", "torch.cuda.", 1)
    return result


def _place_tensors_on_cpu() -> None:
    # `with torch.device(...)` knows factories by identity and caches the set on first use.
    torch.utils._device._device_constructors()
    _replace(torch, **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES})
    _replace(torch.cuda, current_device=lambda: "cpu", set_device=lambda device: None)
    _replace(torch.Tensor, cuda=lambda self, *args, **kwargs: self, type=_type_named_cuda)


class _Event:
    """CPU work is finished when its call returns, so there is never anything to wait for."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def record(self, stream: object = None) -> None:
        pass

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class _Stream:
    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def wait_event(self, event: object) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()


def _make_streams_synchronous() -> None:
    only_stream = _Stream()
    _replace(
        torch.cuda,
        Event=_Event,
        Stream=_Stream,
        stream=lambda stream: contextlib.nullcontext(),
        current_stream=lambda device=None: only_stream,
        default_stream=lambda device=None: only_stream,
        synchronize=lambda device=None: None,
        is_current_stream_capturing=lambda: False,
    )


def _use_cpu_generator() -> None:
    """Megatron's RNG tracker then forks the generator that CPU dropout really draws from."""
    from megatron.core.tensor_parallel import random

    generator = torch.default_generator

    def get_state(*args: object, **kwargs: object) -> torch.Tensor:
        return generator.get_state()

    def set_state(new_state: torch.Tensor, *args: object, **kwargs: object) -> None:
        generator.set_state(new_state)

    _replace(
        torch.cuda,
        get_rng_state=get_state,
        set_rng_state=set_state,
        manual_seed=lambda seed: generator.manual_seed(seed),
        initial_seed=lambda: generator.initial_seed(),
    )
    _replace(random, _get_cuda_rng_state=get_state, _set_cuda_rng_state=set_state)
    # With one generator for both, this warning would follow every dropout.
    logging.getLogger(random.__name__).addFilter(
        lambda record: "CPU RNG state changed" not in str(record.msg)
    )


def _run_fused_functions_eagerly() -> None:
    """Megatron wraps small functions in ``torch.compile``, which on CPU runs a C++ compiler.

    Its own switch covers only modules that are not loaded yet; the others are unwrapped here.
    """
    from megatron.core import jit

    jit.disable_jit_fuser()
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("megatron."):
            _unwrap_compiled(module)
            for value in list(vars(module).values()):
                if isinstance(value, type) and value.__module__ == module_name:
                    _unwrap_compiled(value)


def _unwrap_compiled(owner: object) -> None:
    for name, value in list(vars(owner).items()):
        static = isinstance(value, staticmethod)
        function = value.__func__ if static else value
        if not isinstance(function, type(_unwrap_compiled)):
            continue
        original = vars(function).get("_torchdynamo_orig_callable")
        if original is not None:
            setattr(owner, name, staticmethod(original) if static else original)


def _route_experts_without_transformer_engine() -> None:
    """The router of megatron-core 0.16 reads a name that only Transformer Engine defines."""
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)
