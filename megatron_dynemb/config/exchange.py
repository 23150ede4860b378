"""How a table's rows and gradients travel."""

from dataclasses import dataclass
from typing import Literal

import torch

from megatron_dynemb.config.checks import check_choice, check_integer, check_number


@dataclass(frozen=True, kw_only=True)
class Exchange:
    mode: Literal["deferred", "immediate"] = "deferred"
    """Send in finalize, or in each backward, which all ranks must then run in the same order."""
    bucket_bytes: int | None = None
    """Split the exchange so that a rank sends about this much at once; 0 sends the table alone."""
    dtype: torch.dtype = torch.float32
    """The gradients' type on the wire. They are always summed in float32."""
    scale: float = 1.0
    """Multiplies the table's gradient, before the norm is taken."""
    pooling: Literal["auto", "owner", "rows"] = "auto"
    """Where sum and mean bags are pooled: on the rows' owners, or here from fetched rows."""
    working_set_bytes: int | None = None
    """Past this size, the next lookup first sends gradients to their owners and frees the slots."""
    shared_memory: bool | Literal["auto"] = "auto"
    """Groups of ranks on one host pass host messages through /dev/shm, not gloo's sockets.

    "auto" follows the model's tables that say True or False, and else is on for tables on the CPU.
    """

    def _check(self) -> None:
        check_choice("Exchange.mode", self.mode, "deferred", "immediate")
        check_choice("Exchange.dtype", self.dtype, torch.float32, torch.bfloat16)
        check_choice("Exchange.pooling", self.pooling, "auto", "owner", "rows")
        check_choice("Exchange.shared_memory", self.shared_memory, "auto", True, False)
        check_number("Exchange.scale", self.scale)
        if self.bucket_bytes is not None:
            check_integer("Exchange.bucket_bytes", self.bucket_bytes, 0)
        if self.working_set_bytes is not None:
            check_integer("Exchange.working_set_bytes", self.working_set_bytes, 0)
