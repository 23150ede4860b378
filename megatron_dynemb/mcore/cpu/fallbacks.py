"""Makes Megatron use its torch fallbacks although Transformer Engine or Apex is installed.

Megatron chooses between them as each of its modules loads, and many have loaded before anyone can
call `enable_cpu()`. So the two libraries are hidden from the modules still to come, and in the
loaded ones each choice is set to what Megatron would have chosen without them.
"""

import gc
import importlib.util
import sys
from typing import Any, NoReturn

import torch
from megatron.core import utils
from megatron.core.transformer import transformer_block
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from megatron_dynemb import patches
from megatron_dynemb.errors import TableError

_GPU_PACKAGES = ("transformer_engine", "transformer_engine_torch", "apex", "amp_C")
_TE_EXTENSION = "megatron.core.extensions.transformer_engine"
_TEARDOWN_CALLBACKS = "megatron.core.parallel_state._MODEL_PARALLEL_TEARDOWN_CALLBACKS"


def installed_gpu_packages() -> list[str]:
    """Returns the top-level packages of the two libraries that can be imported."""
    return [name for name in _GPU_PACKAGES if importlib.util.find_spec(name) is not None]


def refuse_existing_gpu_objects() -> None:
    """Raises if a layer or an optimizer of either library exists. No patch can convert it."""
    gc.collect()
    for kind in {type(value) for value in gc.get_objects()}:
        if issubclass(kind, (torch.nn.Module, torch.optim.Optimizer)) and _needs_gpu(kind):
            raise TableError(
                f"enable_cpu() came too late: a {kind.__name__} exists already, which runs on "
                "Transformer Engine or Apex and so needs a GPU. Call enable_cpu() before making "
                "any model or optimizer, and use Megatron's local layer spec"
            )


def replacements() -> dict[str, object]:
    """Returns what Megatron's loaded modules would hold without the libraries, by dotted name."""
    patches.require(patches.CPU_FALLBACKS)
    found: dict[str, object] = {
        "megatron.core.utils._te_version": None,
        "megatron.core.optimizer.USING_PYTORCH_OPTIMIZER": True,
        "megatron.core.optimizer.Adam": torch.optim.AdamW,
        "megatron.core.optimizer.SGD": torch.optim.SGD,
        "megatron.core.optimizer.distrib_optimizer.Adam": torch.optim.Adam,
        "megatron.core.optimizer.clip_grads.l2_norm_impl": utils.local_multi_tensor_l2_norm,
        "megatron.core.transformer.transformer_block.LayerNormImpl": WrappedTorchNorm,
        "megatron.core.transformer.transformer_block.FusedLayerNorm.__new__": _torch_norm,
    }
    in_every_module = {
        "HAVE_TE": False,
        "HAVE_TE_*": False,
        "HAVE_APEX": False,
        "HAVE_APEX_OR_TE": False,
        "HAVE_FUSED_LAYER_NORM": False,
        "HAVE_PERSIST_LAYER_NORM": False,
        "USING_TE_OPTIMIZER": False,
        "USING_APEX_OPTIMIZER": False,
        "LNImpl": WrappedTorchNorm,
        "multi_tensor_applier": utils.local_multi_tensor_applier,
        "multi_tensor_l2norm": utils.local_multi_tensor_l2_norm,
        "multi_tensor_scale_impl": utils.local_multi_tensor_scale,
        "multi_tensor_scale_tensor_impl": None,
        "SplitAlongDim": None,
        "te_general_gemm": None,
        "get_cpu_offload_context": None,
    }
    for attribute, fallback in in_every_module.items():
        found |= dict.fromkeys(patches.find(f"megatron.*.{attribute}"), fallback)
    for method in ("__new__", "__init__"):
        layers = patches.find(f"{_TE_EXTENSION}.TE*.{method}")
        found |= dict.fromkeys(layers, _refuse_layer)
    for name, stages in patches.find(_TEARDOWN_CALLBACKS).items():
        found[name] = {
            stage: [callback for callback in callbacks if callback.__module__ != _TE_EXTENSION]
            for stage, callbacks in stages.items()
        }
    return found


def hide(packages: list[str]) -> None:
    """Makes every later import of these packages, or of their modules, raise `ImportError`."""
    loaded = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    patches.get("sys.modules").update(dict.fromkeys([*packages, *loaded]))


def _needs_gpu(kind: type) -> bool:
    # Megatron's FusedLayerNorm calls Apex without inheriting from any of its classes.
    return issubclass(kind, transformer_block.FusedLayerNorm) or any(
        base.__module__.partition(".")[0] in _GPU_PACKAGES for base in kind.__mro__
    )


def _torch_norm(cls: type, *args: Any, **kwargs: Any) -> Any:
    """Builds torch's norm in place of `FusedLayerNorm`. A subclass cannot be swapped for it."""
    if cls is not transformer_block.FusedLayerNorm:
        _refuse_layer()
    return WrappedTorchNorm(*args, **kwargs)


def _refuse_layer(*args: Any, **kwargs: Any) -> NoReturn:
    raise TableError(
        "the layers of Transformer Engine and Apex need a GPU, and cannot be built after "
        "enable_cpu(). Use Megatron's local layer spec, or pass --transformer-impl local"
    )
