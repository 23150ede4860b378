"""Carries keys and records to the ranks that hold them. Collective over the shard group."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from megatron_dynemb.config import RowWiseAdagrad
from megatron_dynemb.store import Records
from megatron_dynemb.table.sharded_table import ShardedTable


def ask_owners(
    table: ShardedTable, label: str, keys_N: Tensor, answer: Callable[[Tensor], Tensor]
) -> Tensor:
    """Returns each key's item of what `answer` gives on the key's owner."""
    group, index = table.placement.shard_group, table.placement.table_index
    if group.size == 1:
        return answer(keys_N)
    order_N, counts = _sort_by_rank(table.placement.shard_ranks.owners(keys_N), group.size)
    asked = group.all_to_all_v(keys_N[order_N].split(counts), label=label, table_index=index)
    answers = answer(torch.cat(asked)).split([*map(len, asked)])
    received_N = torch.cat(group.all_to_all_v(answers, label=label, table_index=index))
    return torch.empty_like(received_N).index_copy_(0, order_N, received_N)


def to_holders(table: ShardedTable, label: str, section: str, records: Records) -> Records:
    """Returns what this rank holds of all ranks' whole records, lowest rank first."""
    group, shard_ranks = table.placement.shard_group, table.placement.shard_ranks
    if not shard_ranks.by_columns:
        return to_ranks(table, label, records, shard_ranks.owners(records["keys"]))
    none = {name: field[:0] for name, field in records.items()}
    outgoing = [
        columns_of(table, section, records if rank in shard_ranks.holders else none, rank)
        for rank in range(group.size)
    ]
    shapes = [columns_of(table, section, none, group.rank)] * group.size
    received = exchange_columns(table, label, outgoing, shapes)
    return {name: torch.cat(parts) for name, parts in received.items()}


def to_ranks(table: ShardedTable, label: str, records: Records, ranks_N: Tensor) -> Records:
    """Sends each record to its rank, and returns those that arrive, lowest rank first."""
    group, index = table.placement.shard_group, table.placement.table_index
    if group.size == 1:
        return records
    order_N, counts = _sort_by_rank(ranks_N, group.size)
    received = {}
    for name in sorted(records):
        outgoing = records[name][order_N].split(counts)
        received[name] = torch.cat(group.all_to_all_v(outgoing, label=label, table_index=index))
    return received


def _sort_by_rank(ranks_N: Tensor, world: int) -> tuple[Tensor, list[int]]:
    return ranks_N.argsort(stable=True), ranks_N.bincount(minlength=world).tolist()


def exchange_columns(
    table: ShardedTable, label: str, outgoing: list[Records], shapes: list[Records]
) -> dict[str, list[Tensor]]:
    """Sends `outgoing[r]` to rank r, and gets from it records as wide as those of `shapes[r]`."""
    group, index = table.placement.shard_group, table.placement.table_index
    flat = {
        name: group.all_to_all_v(
            [records[name].reshape(-1) for records in outgoing], label=label, table_index=index
        )
        for name in sorted(outgoing[0])
    }
    return {
        name: [
            part.view(len(keys), *like[name].shape[1:])
            for part, keys, like in zip(parts, flat["keys"], shapes, strict=True)
        ]
        for name, parts in flat.items()
    }


def is_per_column(table: ShardedTable, section: str, field: str) -> bool:
    """Whether each part of a column-wise table has only its own columns of that field."""
    per_row_state = isinstance(table.optimizer.rule, RowWiseAdagrad)
    return section != "candidates" and (
        field == "weights" or (field == "state" and not per_row_state)
    )


def columns_of(
    table: ShardedTable, section: str, records: Mapping[str, Tensor], rank: int
) -> Records:
    """A rank's columns of whole records. Adam's state is two rows, and both are cut."""
    kept = table.placement.shard_ranks.columns(rank, table.dim)
    return {
        name: field.unflatten(1, (-1, table.dim))[:, :, kept.start : kept.stop].flatten(1)
        if is_per_column(table, section, name)
        else field
        for name, field in records.items()
    }
