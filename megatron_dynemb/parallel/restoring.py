"""Restores tables from records that are in memory, where rows and state arrive apart.

As with torch's parameters, loading rows leaves the optimizer's state alone, and the two may be
loaded in either order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from megatron_dynemb.parallel import averaging, bounds, contents
from megatron_dynemb.parallel.access import on_all_holders
from megatron_dynemb.parallel.groups import describe
from megatron_dynemb.parallel.saved_table import Records, SavedTable
from megatron_dynemb.parallel.sharded_table import ShardedTable

Owned = Mapping[str, Sequence[Records]]
"""For each section, batches of the records that this rank owns."""

_BATCH_BYTES = 8 << 20


def replace_rows(table: ShardedTable, saved: SavedTable, owned: Owned, *, totals: bool) -> None:
    """Collective over all ranks that hold the table."""
    # The step is part of what ranks compare, so shares of different checkpoints are refused.
    what = f"{describe('load', [table])} as it was after step {saved.clock_steps}"
    rows = {name: sum(len(batch["keys"]) for batch in owned[name]) for name in owned}
    states: list[Records] = []

    def prepare() -> None:
        contents.reserve(table, rows)
        if "state" in table.shard.planes:
            states.append(contents.source_of(table.shard, ["keys", "state"]).take_all())

    def fill() -> None:
        contents.start_over(table, saved, totals=totals)
        for section, batches in owned.items():
            for records in batches:
                contents.put(table, saved, section, records)
        for records in (*states, *_early_states(table)):
            _set_state(table, records)
        _early_states(table).clear()

    on_all_holders(table, what, prepare)
    on_all_holders(table, what, fill)
    bounds.enforce([table])


def replace_state(table: ShardedTable, owned: Sequence[Records]) -> None:
    """Rows that the batches lack get fresh state. Sends nothing."""
    assert table.rule is not None
    if "state" in table.shard.planes:
        for page in table.shard.planes["state"].views(0, len(table.shard)):
            page.fill_(table.rule._state(table.dim)[1])
    _early_states(table)[:] = [_set_state(table, records) for records in owned]


def _early_states(table: ShardedTable) -> list[Records]:
    """State of keys that are not stored. It waits for their rows until the next step."""
    optimizer = table.optimizer()
    return [] if optimizer is None else optimizer._early_states.setdefault(table, [])


def _set_state(table: ShardedTable, records: Records) -> Records:
    """Returns the records of keys that are not stored."""
    rows = table.shard.find(records["keys"])
    stored = contents.select({"rows": rows, "state": records["state"]}, rows >= 0)
    table.shard.planes["state"].put(stored["rows"], stored["state"])
    return contents.select(records, rows < 0)


def duplicate(table: ShardedTable) -> ShardedTable:
    """The same rows on the same ranks, with no optimizer. Collective if the table is sharded."""
    twin, bound = ShardedTable(table.spec, table.device), table.bound
    twin.frozen, twin.all_reduce_hook = table.frozen, table.all_reduce_hook

    def fill() -> None:
        saved, sources = contents.describe_table(table), contents.sources(table, with_state=False)
        contents.reserve(twin, {section: source.rows for section, source in sources.items()})
        contents.start_over(twin, saved, totals=True)
        size = max(_BATCH_BYTES // (4 * table.dim), 1)
        for section, source in sources.items():
            for begin in range(0, source.rows, size):
                rows = range(begin, min(begin + size, source.rows))
                contents.put(twin, saved, section, source.take(rows))

    if bound is None:
        fill()
        return twin
    averaging.sync_now([table])
    twin.place(bound)
    # The copy takes a column in every later handshake, so all ranks must make one.
    on_all_holders(table, describe("copy", [table]), fill)
    column, replica_column = bound.channel.add(twin), bound.replicas.add(twin)
    twin.bound = replace(bound, column=column, replica_column=replica_column)
    return twin
