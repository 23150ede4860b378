"""Lets `megatron.training` start without a GPU.

Importing that package reconfigures all logging, so CPU mode does not import it. If the program has
not done so yet, the patches wait until it does.
"""

import sys
from types import ModuleType
from typing import Any

import torch

from megatron_dynemb import patches
from megatron_dynemb.mcore import compat
from megatron_dynemb.mcore.cpu.overlay import Overlay

_PACKAGE = "megatron.training"


def is_imported() -> bool:
    return _PACKAGE in sys.modules


def replacements() -> dict[str, object]:
    """Returns the replacements, by the dotted names that they replace."""
    patches.require(patches.CPU_TRAINING_LOOP)
    one_gpu = Overlay(torch.cuda, is_available=lambda: True, device_count=lambda: 1)
    found: dict[str, object] = {
        f"{_PACKAGE}.initialize.torch": Overlay(torch, cuda=one_gpu),
        # For older GPUs, tensor parallelism demands a CUDA setting in the environment.
        f"{_PACKAGE}.arguments.get_device_arch_version": lambda: 10,
        f"{_PACKAGE}.training.set_jit_fusion_options": lambda *args, **kwargs: None,
        f"{_PACKAGE}.training.warmup_training_kernels": lambda *args, **kwargs: None,
    }
    if not compat.start_up_can_run_make():
        found[f"{_PACKAGE}.initialize._compile_dependencies"] = lambda: None
    return found


def patch_when_imported() -> None:
    """Installs the replacements as soon as the program has imported `megatron.training`."""
    patches.get("sys.meta_path").insert(0, _ImportWatcher())


class _ImportWatcher:
    """An import finder that patches `megatron.training` once it has loaded, and then leaves."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _PACKAGE:
            return None
        specs = (other.find_spec(name, path) for other in sys.meta_path if other is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                patches.replace(replacements())
                sys.meta_path.remove(self)

            spec.loader.exec_module = execute_and_patch
        return spec
