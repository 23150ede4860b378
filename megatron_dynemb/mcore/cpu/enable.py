"""Switches CPU mode on: checks every target first, and then makes all the changes."""

import importlib

from megatron_dynemb import patches
from megatron_dynemb.mcore.cpu import fallbacks, megatron_core, torch_cuda, training_loop

_enabled = False


def enable_cpu() -> None:
    """Makes stock Megatron-Core run on the CPU, for the rest of this process.

    Call it on every rank before building a model or an optimizer. It hides Transformer Engine and
    Apex, so Megatron uses torch's layers and optimizers. A second call does nothing.

    Raises:
        TableError: If torch or Megatron lacks something that must be patched, or if a layer or an
            optimizer of Transformer Engine or Apex exists already. Nothing is changed then.
    """
    global _enabled
    if _enabled:
        return
    # It looks at the real torch while it loads, so it loads before anything is replaced.
    importlib.import_module("torch._dynamo")
    patches.require(patches.CPU_MODE)
    replacements = torch_cuda.replacements() | megatron_core.replacements()
    if training_loop.is_imported():
        replacements |= training_loop.replacements()
    if gpu_packages := fallbacks.installed_gpu_packages():
        fallbacks.refuse_existing_gpu_objects()
        replacements |= fallbacks.replacements()

    patches.replace(replacements)
    fallbacks.hide(gpu_packages)
    torch_cuda.register_factories_with_torchscript()
    megatron_core.silence_generator_warning()
    if not training_loop.is_imported():
        training_loop.patch_when_imported()
    _enabled = True
