"""The only importer of the compiled code: tensors in, tensors out.

Kernels trust their callers. Tensors are contiguous and of the stated type, and room is reserved
beforehand. A `ShardView` or `SetView` tells a kernel where its owner's tensors are. Counts for each
rank and table are on the host, and all other tensors on the views' device.
"""

from megatron_dynemb.kernels import exchange, shard, step
from megatron_dynemb.kernels.library import (
    HOST,
    AllToAll,
    SetView,
    ShardView,
    canonical,
    instruction_set,
    instruction_sets,
    missing_kernels,
    use_instruction_set,
)
from megatron_dynemb.kernels.lookup import Claim, Features, Routes

__all__ = [
    "HOST",
    "AllToAll",
    "Claim",
    "Features",
    "Routes",
    "SetView",
    "ShardView",
    "canonical",
    "exchange",
    "instruction_set",
    "instruction_sets",
    "missing_kernels",
    "shard",
    "step",
    "use_instruction_set",
]
