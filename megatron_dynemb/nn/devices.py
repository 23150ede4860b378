"""Which device a table is made on, and moving it."""

import torch

from megatron_dynemb import kernels
from megatron_dynemb.errors import table_error
from megatron_dynemb.parallel.sharded_table import ShardedTable


def for_new_table(name: str) -> torch.device:
    """torch's default device. A new table has no rows, so it need not be put off as "meta"."""
    device = torch.empty(0, device=torch.get_default_device()).device  # with its index
    if device.type == "meta":
        return kernels.HOST
    if problem := kernels.missing_kernels(device):
        raise table_error(name, f"it cannot be made on {device}: {problem}")
    return device


def move(table: ShardedTable, device: torch.device) -> None:
    """Sends nothing. If it fails, the table stays where it was."""
    if device == table.device:
        return
    if problem := kernels.missing_kernels(device):
        raise table_error(table.name, f"it cannot move to {device}: {problem}")
    table.check_no_gradient(f"it cannot move to {device} while it has a gradient")
    if table.early_requests:
        problem = f"it cannot move to {device} between a prefetch for the next step and that step"
        raise table_error(table.name, problem)
    table.move_to(device)
