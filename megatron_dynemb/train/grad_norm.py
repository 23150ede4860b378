"""Norms and zero counts of finalized gradients, for the clip and for Megatron's checks."""

from collections.abc import Sequence

import torch

from megatron_dynemb import kernels
from megatron_dynemb.table.groups import by_group, label_of
from megatron_dynemb.table.sharded_table import ShardedTable


def local_squares(tables: Sequence[ShardedTable]) -> list[float]:
    """Returns this rank's share of each gradient's squared norm."""
    squares = kernels.step.sum_squares([table.step.owner_grads.view for table in tables])
    return [s * table.total_grad_scale**2 for s, table in zip(squares, tables, strict=True)]


def total_squares(tables: Sequence[ShardedTable]) -> list[float]:
    """Returns each gradient's squared norm, or for replicas that average the mean of theirs.

    Collective over the shard groups and the averaging groups.
    """
    squares = dict(zip(tables, local_squares(tables), strict=True))
    for kind in ("shard_group", "averaging_group"):
        for group, members in by_group(tables, kind):
            divisor = group.size if kind == "averaging_group" else 1
            values = [squares[table] / divisor for table in members]
            totals = group.all_reduce(values, torch.float64, label=label_of("norm", members))
            squares.update(zip(members, totals, strict=True))
    return list(squares.values())


def count_zeros(tables: Sequence[ShardedTable]) -> list[int]:
    """Counts the zeros in this rank's touched gradient rows."""
    return kernels.step.count_zeros([table.step.owner_grads.view for table in tables])
