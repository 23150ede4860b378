"""The optimizer step of tables whose gradients are finalized."""

from collections.abc import Sequence

from megatron_dynemb import kernels
from megatron_dynemb.parallel import lookahead
from megatron_dynemb.parallel.phases import phase
from megatron_dynemb.parallel.sharded_table import ShardedTable


def squared_norms(tables: Sequence[ShardedTable]) -> list[float]:
    """This rank's share of each gradient's squared norm."""
    squares = kernels.step.sum_squares([table.sums.view for table in tables])
    return [total * table.total_scale**2 for total, table in zip(squares, tables, strict=True)]


def count_zeros(tables: Sequence[ShardedTable]) -> int:
    """The zeros in this rank's touched gradient rows."""
    return sum(kernels.step.count_zeros([table.sums.view for table in tables]))


def update(tables: Sequence[ShardedTable], updates: Sequence[kernels.step.Update]) -> None:
    """Updates the touched rows that this rank owns. Sends nothing."""
    if not tables:
        return
    with phase("update", tables[0]):
        sums = [table.sums.view for table in tables]
        new_rows = kernels.step.count_new(sums)
        for table, count in zip(tables, new_rows, strict=True):
            if count:
                table.shard.reserve(count)
        kernels.step.update(sums, updates)
    for table, count in zip(tables, new_rows, strict=True):
        table.counters.inserts += count
        table.steps += 1


def end(tables: Sequence[ShardedTable]) -> None:
    """Ends the step, taken or skipped. Collective if keys were prefetched for the next one."""
    for table in tables:
        table.end_working_set()
    lookahead.start_next_step(tables)
