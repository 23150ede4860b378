"""Puts the records of a column-wise table together, since every format stores whole rows."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.comm.group import ALONE, Group
from megatron_dynemb.ops import routing
from megatron_dynemb.records import batches, sources
from megatron_dynemb.records.sources import Source
from megatron_dynemb.store import Records
from megatron_dynemb.table.groups import label_of
from megatron_dynemb.table.sharded_table import ShardedTable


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
    """Returns this rank's share of whole records. `take` gives those of a slice of `items`.

    The parts of a column-wise table have the same items, and take turns at putting a block
    together. For such a table, this call and reading the blocks are collective over `group_of`.
    """
    shard_ranks, group, empty = (
        table.placement.shard_ranks,
        table.placement.shard_group,
        take(items[:0]),
    )
    if not shard_ranks.by_columns:
        size = block_size(empty)
        blocks = (take(items[at : at + size]) for at in range(0, len(items), size))
        return Blocks(len(items), empty, size, blocks)
    label = label_of(f"collecting the {section}", [table])
    total = group.all_reduce([len(items) * table.placement.counts_keys], torch.int64, label=label)[
        0
    ]
    whole = _no_whole_records(table, section, empty)
    size = block_size(whole)

    def start(turn: int, rank: int) -> int:
        return turn + (rank - shard_ranks.first) * size if rank in shard_ranks.holders else total

    def collect(turns: range) -> Iterator[Records]:
        for turn in turns:
            starts = (start(turn, rank) for rank in range(group.size))
            outgoing = [take(items[at : at + size]) for at in starts]
            if len((block := _collect(table, label, section, outgoing))["keys"]):
                yield block

    turns = range(0, total, size * shard_ranks.size)
    rows = sum(min(max(total - start(turn, group.rank), 0), size) for turn in turns)
    return Blocks(rows, whole, size, collect(turns))


def whole_sources(table: ShardedTable, local: Mapping[str, Source]) -> dict[str, Source]:
    """Returns sources of whole records. For a column-wise table it is collective, and copies."""
    if not table.placement.shard_ranks.by_columns:
        return dict(local)
    found = {}
    for section, source in local.items():
        share = whole_blocks(table, section, range(source.rows), source.take, lambda _: 1 << 16)
        found[section] = sources.in_memory(batches.concatenate([share.empty, *share.blocks]))
    return found


def group_of(table: ShardedTable) -> Group:
    """The ranks that `whole_blocks` waits for, which must hear if one of them fails meanwhile."""
    return table.placement.shard_group if table.is_column_wise else ALONE


def _collect(table: ShardedTable, label: str, section: str, outgoing: list[Records]) -> Records:
    """Each part passes its columns of the records for each rank, which gets them whole."""
    group, shard_ranks = table.placement.shard_group, table.placement.shard_ranks
    none = _no_whole_records(table, section, outgoing[0])
    shapes = [routing.columns_of(table, section, none, rank) for rank in range(group.size)]
    whole = {}
    for name, parts in routing.exchange_columns(table, label, outgoing, shapes).items():
        whole[name] = parts[shard_ranks.first]
        if routing.is_per_column(table, section, name):
            rows = none[name].shape[1] // table.dim
            pieces = [parts[rank].unflatten(1, (rows, -1)) for rank in shard_ranks.holders]
            whole[name] = torch.cat(pieces, 2).flatten(1)
    return whole


def _no_whole_records(table: ShardedTable, section: str, records: Records) -> Records:
    """Returns empty records, with the shapes that these have when they are whole."""
    local = table.shard.weights.width
    return {
        name: field.new_empty(0, field.shape[1] // local * table.dim)
        if routing.is_per_column(table, section, name)
        else field[:0]
        for name, field in records.items()
    }
