"""The only importer of the compiled code: tensors in, tensors out.

Kernels trust their callers. Tensors are contiguous, on the CPU and of the stated type, and room is
reserved beforehand. A `ShardView` or `SetView` tells a kernel where its owner's tensors are.
"""

from megatron_dynemb.kernels import exchange, shard, step
from megatron_dynemb.kernels.library import (
    SetView,
    ShardView,
    instruction_set,
    instruction_sets,
    use_instruction_set,
)
from megatron_dynemb.kernels.lookup import Features

__all__ = [
    "Features",
    "SetView",
    "ShardView",
    "exchange",
    "instruction_set",
    "instruction_sets",
    "shard",
    "step",
    "use_instruction_set",
]
