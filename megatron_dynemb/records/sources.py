"""Takes a table's description and this rank's records out of it. Nothing here communicates."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from megatron_dynemb.records.saved_table import SavedOptimizer, SavedTable
from megatron_dynemb.store import Records, Shard
from megatron_dynemb.table.sharded_table import ShardedTable


class Source(NamedTuple):
    """This rank's records of one section."""

    rows: int
    take: Callable[[range | Tensor], Records]
    """Copies of the records with these row numbers."""
    keys: Callable[[], Tensor]

    def take_all(self) -> Records:
        return self.take(range(self.rows))


def of_table(table: ShardedTable, *, with_state: bool) -> dict[str, Source]:
    """Returns a source for each section that the table has."""
    found = {}
    for section, shard in shards_of(table).items():
        left_out = {"use_counts"} if with_state else {"use_counts", "state"}
        found[section] = of_shard(shard, [name for name in shard.fields if name not in left_out])
    if table.shard.changes is not None:
        keys, stamps = table.shard.changes.deleted()
        found["deleted"] = in_memory({"keys": keys, "stamps": stamps})
    return found


def in_memory(records: Records) -> Source:
    def take(rows: range | Tensor) -> Records:
        at = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        return {name: field[at].clone() for name, field in records.items()}

    return Source(len(records["keys"]), take, lambda: records["keys"])


def of_shard(shard: Shard, names: list[str]) -> Source:
    return Source(
        len(shard),
        lambda rows: {name: field.cpu() for name, field in shard.take(rows, names).items()},
        lambda: shard.take(range(len(shard)), ["keys"])["keys"].cpu(),
    )


def describe_table(table: ShardedTable, param_group: dict[str, Any] | None = None) -> SavedTable:
    """Includes this rank's counters, and the optimizer if its `param_group` is given."""
    changes, counters = table.shard.changes, table.counters.totals()
    del counters["working_set_peak_bytes"]  # it describes a process, not the table
    return SavedTable.of(
        table.spec,
        optimizer=None if param_group is None else describe_optimizer(table, param_group),
        clock_steps=table.clock.steps,
        latest_score=table.clock.latest_score,
        generation=None if changes is None else changes.generation,
        exports=copy.deepcopy(table.exports),
        counters=counters,
    )


def describe_optimizer(table: ShardedTable, param_group: dict[str, Any]) -> SavedOptimizer:
    assert table.optimizer.rule is not None
    return SavedOptimizer.of(table.optimizer.rule, table.optimizer.steps, param_group)


def shards_of(table: ShardedTable) -> dict[str, Shard]:
    shards = {"rows": table.shard, "candidates": table.admission_counts}
    return {section: shard for section, shard in shards.items() if shard is not None}
