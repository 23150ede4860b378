"""CPU mode: lets unmodified Megatron-Core run on CPU tensors and gloo.

Megatron names CUDA directly, so the few parts of torch that it reaches are pointed at the CPU.
``torch.cuda.is_available()`` keeps telling the truth.
"""

import contextlib
import functools
import importlib
import logging
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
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
    # These look at the real torch while they load, so they load before anything is replaced.
    importlib.import_module("torch._dynamo")
    importlib.import_module("megatron.core")

    _place_tensors_on_cpu()
    _make_streams_synchronous()
    _use_cpu_generator()
    _run_fused_functions_eagerly()
    _send_between_stages_over_gloo()
    _run_experts_on_cpu()
    if "megatron.training" in sys.modules:
        _run_training_loop_on_cpu()
    else:
        sys.meta_path.insert(0, _TrainingImportWatcher())
    _enabled = True


def _replace(owner: object, **attributes: object) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


class _Overlay:
    """A module with some names changed, for one importer."""

    def __init__(self, module: object, **changed: object) -> None:
        self._module = module
        vars(self).update(changed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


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
    from megatron.core.models.common.embeddings import rotary_pos_embedding

    # Its cache key in 0.21 is `torch.device("cuda", current_device())`, which needs an index.
    _replace(rotary_pos_embedding, torch=_Overlay(torch, device=lambda *args: torch.device("cpu")))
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
        if not isinstance(function, FunctionType):
            continue
        original = vars(function).get("_torchdynamo_orig_callable")
        if original is not None:
            setattr(owner, name, staticmethod(original) if static else original)


def _send_between_stages_over_gloo() -> None:
    from megatron.core.pipeline_parallel import p2p_communication as p2p

    stock = p2p._p2p_ops

    def start(**kwargs: Any) -> dict[str, Any]:
        # The schedule may free an output while gloo still reads it. An alias keeps the memory.
        for name in ("tensor_send_prev", "tensor_send_next"):
            if kwargs[name] is not None:
                kwargs[name] = kwargs[name].detach()
        return stock(**kwargs)

    # With two interleaved stages, 0.16's batched sends swap activations with gradients. The
    # unbatched ones pair up correctly, and gloo gains nothing from a batch.
    _replace(p2p, _p2p_ops=start, _batched_p2p_ops=lambda **kwargs: list(start(**kwargs).values()))


def _run_experts_on_cpu() -> None:
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    # Megatron converts CUDA tensors only, and all_to_all refuses tensors as split sizes.
    def to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    _replace(token_dispatcher, maybe_move_tensor_to_cpu=to_host)
    # The router of 0.16 reads a name that only Transformer Engine defines.
    vars(moe_utils).setdefault("te_general_gemm", None)


class _TrainingImportWatcher:
    """Waits for the program to import ``megatron.training``, which reconfigures all logging."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "megatron.training":
            return None
        specs = (other.find_spec(name, path) for other in sys.meta_path if other is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_on_cpu(module: ModuleType) -> None:
                execute(module)
                _run_training_loop_on_cpu()

            _replace(spec.loader, exec_module=execute_on_cpu)
        return spec


def _run_training_loop_on_cpu() -> None:
    from megatron.training import arguments, initialize, training

    from megatron_dynemb.mcore import compat

    # Start-up makes no process groups without a device. Only it is told that there is one.
    one_device = _Overlay(torch.cuda, is_available=lambda: True, device_count=lambda: 1)
    _replace(initialize, torch=_Overlay(torch, cuda=one_device))
    # For older GPUs, tensor parallelism demands a CUDA setting in the environment.
    _replace(arguments, get_device_arch_version=lambda: 10)
    # Both only trigger the compilation of functions that now run eagerly.
    _replace(
        training,
        set_jit_fusion_options=lambda *args, **kwargs: None,
        warmup_training_kernels=lambda *args, **kwargs: None,
    )
    if not compat.start_up_can_run_make():
        _replace(initialize, _compile_dependencies=lambda: None)
