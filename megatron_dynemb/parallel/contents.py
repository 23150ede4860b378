"""Takes out of a table, and puts back, all that must survive a restart.

Files, state dicts and copies all go through here. Records are on the host, wherever the table is.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.errors import table_error
from megatron_dynemb.parallel import averaging, columns
from megatron_dynemb.parallel.groups import describe
from megatron_dynemb.parallel.placement import ALONE
from megatron_dynemb.parallel.saved_table import (
    Records,
    SavedOptimizer,
    SavedTable,
    from_json,
    to_json,
)
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.store import Shard


class Source(NamedTuple):
    """This rank's records of one section."""

    rows: int
    take: Callable[[range | Tensor], Records]
    """Copies of the records with these row numbers."""
    keys: Callable[[], Tensor]

    def take_all(self) -> Records:
        return self.take(range(self.rows))


def sources(table: ShardedTable, *, with_state: bool) -> dict[str, Source]:
    """The sections that the table has."""
    found = {}
    for section, shard in _shards(table).items():
        left_out = {"heat"} if with_state else {"heat", "state"}
        found[section] = source_of(shard, [name for name in shard.planes if name not in left_out])
    if table.shard.changes is not None:
        keys, stamps = table.shard.changes.deleted()
        found["deleted"] = _source_in_memory({"keys": keys, "stamps": stamps})
    return found


def _source_in_memory(records: Records) -> Source:
    def take(rows: range | Tensor) -> Records:
        at = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        return {name: plane[at].clone() for name, plane in records.items()}

    return Source(len(records["keys"]), take, lambda: records["keys"])


def source_of(shard: Shard, names: list[str]) -> Source:
    return Source(
        len(shard),
        lambda rows: {name: plane.cpu() for name, plane in shard.take(rows, names).items()},
        lambda: shard.take(range(len(shard)), ["keys"])["keys"].cpu(),
    )


def describe_table(table: ShardedTable, group: dict[str, Any] | None = None) -> SavedTable:
    """With this rank's counters, and with the optimizer if its parameter `group` is given."""
    changes, counters = table.shard.changes, asdict(table.counters)
    del counters["working_set_peak_bytes"]  # it describes a process, not the table
    return SavedTable.of(
        table.spec,
        optimizer=None if group is None else describe_optimizer(table, group),
        clock_steps=table.clock.steps,
        latest_score=table.clock.latest_score,
        generation=None if changes is None else changes.generation,
        exports=copy.deepcopy(table.exports),
        counters=counters,
    )


def describe_optimizer(table: ShardedTable, group: dict[str, Any]) -> SavedOptimizer:
    assert table.rule is not None
    return SavedOptimizer.of(table.rule, table.steps, group)


def check_table(table: ShardedTable, saved: SavedTable, where: str) -> None:
    if saved.name != table.name:
        raise table_error(table.name, f"{where} has table {saved.name!r} in its place")
    if saved.dim != table.dim:
        raise table_error(table.name, f"it has dim={table.dim}, but dim={saved.dim} in {where}")
    check_no_gradient(table)


def check_no_gradient(table: ShardedTable) -> None:
    table.check_no_gradient("it cannot be loaded while it has a gradient")


def check_optimizer(table: ShardedTable, saved: SavedOptimizer | None, where: str) -> None:
    advice = "load it without the optimizer, which then starts afresh"
    if saved is None:
        raise table_error(table.name, f"{where} has no optimizer state for it; {advice}")
    if (then := saved.rule["kind"]) != (now := type(table.rule).__name__):
        raise table_error(table.name, f"it uses {now}, but {where} has {then}'s state; {advice}")


def reserve(table: ShardedTable, rows: Mapping[str, int]) -> None:
    """Makes room for as many records of each section, in place of the present ones."""
    table.end_working_set()
    for section, shard in _shards(table).items():
        shard.reserve(max(rows.get(section, 0) - len(shard), 0))


def start_over(table: ShardedTable, saved: SavedTable, *, totals: bool) -> None:
    """Empties the table and restores all but its records. `totals`: the counters go here."""
    table.end_working_set()
    averaging.wait([table])
    table.sync, table.drift = None, []
    for shard in _shards(table).values():
        shard.clear()
    if saved.generation is not None:
        table.shard.track_changes().generation = saved.generation
    table.clock.steps = saved.clock_steps
    table.clock.latest_score = saved.latest_score if _scores_fit(table, saved) else None
    table.exports[:] = copy.deepcopy(saved.exports)
    for name in asdict(table.counters):
        setattr(table.counters, name, saved.counters.get(name, 0) if totals else 0)


def restore_optimizer(table: ShardedTable, saved: SavedOptimizer, group: dict[str, Any]) -> None:
    table.steps = saved.steps
    group.update(from_json(saved.group))


def own(table: ShardedTable, section: str, records: Records) -> Records:
    """This rank's part of whole records that every rank has."""
    spread, rank = table.placement.spread, table.placement.channel.rank
    if not spread.by_columns:
        return select(records, spread.owners(records["keys"]) == rank)
    if rank not in spread.ranks:
        return {name: plane[:0] for name, plane in records.items()}
    return columns.cut(table, section, records, rank)


def count_by_holder(table: ShardedTable, keys: Tensor) -> Tensor:
    """How many of the keys each rank of the shard group would hold."""
    spread = table.placement.spread
    counts = spread.owners(keys).bincount(minlength=table.placement.channel.size)
    if spread.by_columns:
        counts[spread.first : spread.first + spread.size] = len(keys)
    return counts


class Blocks(NamedTuple):
    """Whole records, a block at a time."""

    rows: int
    empty: Records
    size: int
    blocks: Iterator[Records]


def whole_blocks(
    table: ShardedTable,
    section: str,
    items: range | Tensor,
    take: Callable[[Any], Records],
    block_size: Callable[[Records], int],
) -> Blocks:
    """This rank's share of whole records. `take` gives those of a slice of `items`.

    By columns, every part has the same items, and the parts take turns at putting a block together.
    This and reading the blocks are then collective over the shard group.
    """
    spread, channel, empty = table.placement.spread, table.placement.channel, take(items[:0])
    if not spread.by_columns:
        size = block_size(empty)
        blocks = (take(items[at : at + size]) for at in range(0, len(items), size))
        return Blocks(len(items), empty, size, blocks)
    what = describe(f"collecting the {section}", [table])
    total = channel.sum(what, [len(items) * table.placement.counts_keys], torch.int64)[0]
    whole = columns.whole_planes(table, section, empty)
    size = block_size(whole)

    def start(turn: int, rank: int) -> int:
        return turn + (rank - spread.first) * size if rank in spread.ranks else total

    def collect(turns: range) -> Iterator[Records]:
        for turn in turns:
            starts = (start(turn, rank) for rank in range(channel.size))
            outgoing = [take(items[at : at + size]) for at in starts]
            if len((block := columns.collect(table, what, section, outgoing))["keys"]):
                yield block

    turns = range(0, total, size * spread.size)
    rows = sum(min(max(total - start(turn, channel.rank), 0), size) for turn in turns)
    return Blocks(rows, whole, size, collect(turns))


def whole_sources(table: ShardedTable, local: Mapping[str, Source]) -> dict[str, Source]:
    """Sources of whole records. By columns, it is collective and keeps a copy of them."""
    if not table.placement.spread.by_columns:
        return dict(local)
    found = {}
    for section, source in local.items():
        share = whole_blocks(table, section, range(source.rows), source.take, lambda _: 1 << 16)
        found[section] = _source_in_memory(concatenate([share.empty, *share.blocks]))
    return found


@contextmanager
def in_step(table: ShardedTable, what: str) -> Iterator[None]:
    """Wraps the use of `whole_blocks`, so that a rank that fails leaves none waiting."""
    channel = table.placement.channel if table.placement.spread.by_columns else ALONE
    with channel.sharing_errors(what):
        yield
    channel.agree(what)


def put(table: ShardedTable, saved: SavedTable, section: str, records: Records) -> None:
    """Stores records that this rank owns. What the live options have no use for is left out."""
    if not len(records["keys"]):
        return
    if section == "deleted":
        if table.shard.changes is not None:
            table.shard.changes.add_deleted(records["keys"], records["stamps"])
    elif (shard := _shards(table).get(section)) is not None:
        usable = {name: plane for name, plane in records.items() if name in shard.planes}
        if section == "rows" and not _scores_fit(table, saved):
            usable.pop("scores", None)
        shard.put(usable, table.first_score)


def _scores_fit(table: ShardedTable, saved: SavedTable) -> bool:
    """A count is no time: under another kind of eviction, scores start afresh."""
    then, now = saved.options.get("eviction"), to_json(table.spec.eviction)
    kinds = {then and then["kind"], now and now["kind"]}
    return len(kinds) == 1 or kinds == {"LRU", "TTL"}


def _shards(table: ShardedTable) -> dict[str, Shard]:
    shards = {"rows": table.shard, "candidates": table.candidates}
    return {section: shard for section, shard in shards.items() if shard is not None}


def select(records: Records, chosen: Tensor) -> Records:
    """The records whose entry of a mask is set; the same tensors if all are."""
    return records if chosen.all() else {name: plane[chosen] for name, plane in records.items()}


def concatenate(batches: list[Records]) -> Records:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
