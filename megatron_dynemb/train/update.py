"""The optimizer step of tables whose gradients are finalized. Only here does training change them.

All three functions are collective over the ranks that hold the tables.
"""

from collections.abc import Sequence

from megatron_dynemb import kernels
from megatron_dynemb.comm.group import raise_on_all_ranks
from megatron_dynemb.kernels.step import Update
from megatron_dynemb.policies import admission, column_wise, eviction, replica_sync
from megatron_dynemb.table.groups import all_groups
from megatron_dynemb.table.sharded_table import ShardedTable
from megatron_dynemb.table.step_state import KeyCounts
from megatron_dynemb.table.timers import phase
from megatron_dynemb.train import prefetch


def reserve(tables: Sequence[ShardedTable]) -> None:
    """Allocates what the update will need. `apply` does that itself, unless it has been done.

    If a rank lacks the memory, all raise, and the step can still be taken later.
    """
    replica_sync.finish(tables)
    new, stored = kernels.step.count_keys([table.step.owner_grads.view for table in tables])
    with raise_on_all_ranks("an optimizer step", *all_groups(tables)):
        for table, new_rows in zip(tables, new, strict=True):
            _reserve_rows(table, new_rows)
    for table, counts in zip(tables, map(KeyCounts, new, stored), strict=True):
        table.step.mark_reserved(counts)


def _reserve_rows(table: ShardedTable, new_rows: int) -> None:
    table.step.check_nothing_lost()
    table.step.working_set.join_side_stream()
    if new_rows:
        for page in table.shard.weights.movable:  # slots point into it, and growing may replace it
            table.step.working_set.keep_alive(page)
        table.shard.reserve(new_rows)
        if table.admission_counts is not None:
            table.admission_counts.reserve(new_rows)


def apply(tables: Sequence[ShardedTable], hyperparameters: Sequence[Update]) -> None:
    """Admits, inserts, updates, scores and evicts, and ends the step."""
    if not tables:
        return
    with phase("update", tables[0]):
        if any(table.step.key_counts is None for table in tables):
            reserve(tables)
        for table in tables:
            if (counts := table.step.key_counts) and counts.new:
                _reserve_rows(table, counts.new)  # an export may have added a field since `reserve`
        try:
            _update_rows(tables, hyperparameters)
        except BaseException as error:  # such as a GPU that refuses scratch memory
            for table in tables:  # a second try could count and update twice
                table.step.mark_lost(f"a step failed halfway and may be partly applied: {error!r}")
            raise
        eviction.evict([table for table in tables if not table.replica.is_dirty])
        replica_sync.after_step(tables)
    prefetch.start_next_step(tables)


def _update_rows(tables: Sequence[ShardedTable], hyperparameters: Sequence[Update]) -> None:
    eviction.advance_clocks(tables)
    sizes_before = [len(table.shard) for table in tables]
    for table in tables:
        if table.placement.averaging_group.size > 1:
            replica_sync.log_dirty_keys(table)
        admission.admit(table)
    squares = [*map(column_wise.mean_row_squares, tables, hyperparameters)]
    kernels.step.update([t.step.owner_grads.view for t in tables], hyperparameters, squares)
    for table, size in zip(tables, sizes_before, strict=True):
        eviction.rescore(table, size)
        assert table.step.key_counts is not None
        table.key_counters.add(inserts=len(table.shard) - size, hits=table.step.key_counts.stored)
        table.optimizer.count_step()
        _promote_hot_rows(table)
        table.step.end()


def _promote_hot_rows(table: ShardedTable) -> None:
    if (tiers := table.shard.tiers) is not None:
        rows, uses = table.step.owner_grads.array("rows"), table.step.owner_grads.array("uses")
        slots = ((uses != 0) & (rows >= 0)).nonzero()[:, 0]
        counted = (uses[slots] - 1).clamp_(min=1)
        moves = tiers.count_and_promote(rows[slots], counted, table.clock.steps)
        table.key_counters.add(promotions=moves)


def skip(tables: Sequence[ShardedTable]) -> None:
    """Ends the step and leaves no trace of it, as after an overflow."""
    for table in tables:
        table.step.end()
    replica_sync.finish(tables)
    prefetch.start_next_step(tables)
