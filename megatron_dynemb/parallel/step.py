"""The optimizer step of tables whose gradients are finalized."""

from collections.abc import Sequence

import torch

from megatron_dynemb import kernels
from megatron_dynemb.parallel import averaging, bounds, columns, lookahead
from megatron_dynemb.parallel.groups import by_channel, describe, on_all_ranks
from megatron_dynemb.parallel.phases import phase
from megatron_dynemb.parallel.sharded_table import KeyCounts, ShardedTable


def squared_norms(tables: Sequence[ShardedTable]) -> list[float]:
    """This rank's share of each gradient's squared norm."""
    squares = kernels.step.sum_squares([table.sums.view for table in tables])
    return [total * table.total_scale**2 for total, table in zip(squares, tables, strict=True)]


def whole_squared_norms(tables: Sequence[ShardedTable]) -> list[float]:
    """Each gradient's squared norm; of replicas that average, the mean of theirs. Collective."""
    squares = dict(zip(tables, squared_norms(tables), strict=True))
    for kind in ("channel", "peers"):
        for channel, group in by_channel(tables, kind):
            values = [squares[table] / (channel.size if kind == "peers" else 1) for table in group]
            totals = channel.sum(describe("norm", group), values, torch.float64)
            squares.update(zip(group, totals, strict=True))
    return list(squares.values())


def count_zeros(tables: Sequence[ShardedTable]) -> list[int]:
    """The zeros in this rank's touched gradient rows."""
    return kernels.step.count_zeros([table.sums.view for table in tables])


def make_room(tables: Sequence[ShardedTable]) -> list[KeyCounts]:
    """Allocates what the update will need. `take` does that itself, unless it has been done.

    Collective. If a rank lacks the memory, all raise, and the step can still be taken later.
    """
    averaging.finish(tables)
    new, stored = kernels.step.count_keys([table.sums.view for table in tables])
    counts = dict(zip(tables, map(KeyCounts, new, stored), strict=True))
    on_all_ranks("an optimizer step", tables, lambda table: _reserve(table, counts[table].new))
    for table in tables:
        table.key_counts = counts[table]
    return list(counts.values())


def _reserve(table: ShardedTable, new_rows: int) -> None:
    table.check_nothing_lost()
    table.working.settle()
    if new_rows:
        # Slots point into the first page, which moves while it is small.
        table.working.buffers += table.shard.weights.movable
        table.shard.reserve(new_rows)
        if table.candidates is not None:
            table.candidates.reserve(new_rows)


def _counted_hits(tables: Sequence[ShardedTable]) -> list[int]:
    """How many of the step's keys each shard has. Makes room first, if nothing has."""
    if any(table.key_counts is None for table in tables):
        return [counts.stored for counts in make_room(tables)]
    hits = []
    for table in tables:
        assert table.key_counts is not None
        if table.key_counts.new:  # an export may have added a plane since
            _reserve(table, table.key_counts.new)
        hits.append(table.key_counts.stored)
    return hits


def take(tables: Sequence[ShardedTable], updates: Sequence[kernels.step.Update]) -> None:
    """Admits, inserts, updates, scores and evicts, and ends the step. Collective."""
    if not tables:
        return
    with phase("update", tables[0]):
        hits = _counted_hits(tables)
        try:
            _apply(tables, updates, hits)
        except BaseException as error:  # such as a GPU that refuses scratch memory
            for table in tables:  # a second try could count and update twice
                table.lost = f"a step failed halfway and may be partly applied: {error!r}"
                table.key_counts = None
            raise
        bounds.enforce([table for table in tables if not table.drift])
        averaging.after_step(tables)
    lookahead.start_next_step(tables)


def _apply(
    tables: Sequence[ShardedTable], updates: Sequence[kernels.step.Update], hits: list[int]
) -> None:
    bounds.advance_clocks(tables)
    sizes = [len(table.shard) for table in tables]
    for table in tables:
        if table.placement.peers.size > 1:
            averaging.note_step(table)
        bounds.admit(table)
    squares = [*map(columns.share_row_squares, tables, updates)]
    kernels.step.update([table.sums.view for table in tables], updates, squares)
    for table, size, count in zip(tables, sizes, hits, strict=True):
        bounds.rescore(table, size)
        counters = table.key_counters
        counters.inserts += len(table.shard) - size
        counters.hits += count
        table.steps += 1
        _keep_hot_rows_near(table)
        table.end_working_set()


def _keep_hot_rows_near(table: ShardedTable) -> None:
    if (tiers := table.shard.tiers) is not None:
        rows, uses = table.sums.array("rows"), table.sums.array("uses")
        slots = ((uses != 0) & (rows >= 0)).nonzero()[:, 0]
        counted = (uses[slots] - 1).clamp_(min=1)
        table.key_counters.promotions += tiers.note_step(rows[slots], counted, table.clock.steps)


def skip(tables: Sequence[ShardedTable]) -> None:
    """Ends the step with no trace. Collective if keys were prefetched for the next one."""
    for table in tables:
        table.end_working_set()
    averaging.finish(tables)
    lookahead.start_next_step(tables)
