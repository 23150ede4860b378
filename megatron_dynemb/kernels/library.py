"""Loads the compiled code, and says which instruction set it runs on."""

import importlib
from typing import Any, TypeAlias

import torch

try:
    # After torch, so that both use one OpenMP runtime and one pool of threads.
    native: Any = importlib.import_module("megatron_dynemb.kernels._native")
except ImportError as error:
    raise ImportError(
        f"megatron-dynemb's compiled kernels did not load ({error}). Build them for this Python "
        "with `pip install .` or `make setup` in the checkout; it needs a C++17 compiler."
    ) from error

ShardView: TypeAlias = Any  # `Shard` of csrc/common/shard.h
SetView: TypeAlias = Any  # `WorkingSet` of csrc/common/working_set.h

threads = torch.get_num_threads


def instruction_sets() -> list[str]:
    """The kernel paths that this CPU can run, the fastest last."""
    best = native.best_instruction_set().value
    return [path.name for path in native.InstructionSet if path.value <= best]


def instruction_set() -> str:
    """The kernel path in use."""
    return native.instruction_set().name


def use_instruction_set(name: str) -> None:
    """Switches the kernel path. All paths give the same bits."""
    if name not in instruction_sets():
        raise ValueError(f"this CPU runs the kernel paths {instruction_sets()}, not {name!r}")
    native.use_instruction_set(native.InstructionSet[name])


def empty(size: int | tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Uninitialised host memory, whatever torch's default device and type are."""
    return torch.empty(size, dtype=dtype, device="cpu")
