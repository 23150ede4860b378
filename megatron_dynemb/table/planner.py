"""Decides which ranks hold each table. It sends nothing: all ranks work out the same plan."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from megatron_dynemb.comm.process_groups import Ranks
from megatron_dynemb.config import ColumnWise, TableRowWise, TableSpec, TableWise
from megatron_dynemb.errors import table_error
from megatron_dynemb.table.placement import ShardRanks

_ASSUMED_ROWS = 1_000_000  # of a table without a capacity


class Plan(NamedTuple):
    groups: list[list[Ranks]]
    """For each stage that has the table, its shard groups."""
    shard_ranks: ShardRanks


def plan(
    tables: Mapping[str, tuple[TableSpec, list[Ranks]]], hosts: Sequence[object], tp_size: int
) -> dict[str, Plan]:
    """Places tables, each given with the ranks of its stages.

    Tables that leave no choice go first. The others follow from the largest down, each to the ranks
    that hold the least so far.
    """
    groups, choices = {}, {}
    for name, (spec, stages) in tables.items():
        groups[name] = [_shard_groups(spec, stage, tp_size) for stage in stages]
        choices[name] = _choices(spec, [g for stage in groups[name] for g in stage], hosts)
    sizes = {name: (s.capacity or _ASSUMED_ROWS) * s.dim for name, (s, _) in tables.items()}
    held: Counter[int] = Counter()

    def holders(name: str, shard_ranks: ShardRanks) -> list[int]:
        return [
            group[rank] for stage in groups[name] for group in stage for rank in shard_ranks.holders
        ]

    plans = {}
    for name in sorted(tables, key=lambda name: (len(choices[name]) > 1, -sizes[name], name)):
        shard_ranks = min(choices[name], key=lambda s: max(held[rank] for rank in holders(name, s)))
        held.update(dict.fromkeys(holders(name, shard_ranks), sizes[name] // shard_ranks.size))
        plans[name] = Plan(groups[name], shard_ranks)
    return plans


def _shard_groups(spec: TableSpec, stage: Ranks, tp_size: int) -> list[Ranks]:
    size = spec.sharding.group_size or len(stage)
    if len(stage) == 1:
        return [stage]
    if len(stage) % size:
        raise table_error(spec.name, f"group_size={size} does not divide its {len(stage)} ranks")
    if spec.sharding.sync is not None and size % tp_size:
        problem = "a replica that averages needs whole tensor-parallel groups"
        raise table_error(spec.name, f"{problem}, so group_size must be a multiple of {tp_size}")
    return [stage[begin : begin + size] for begin in range(0, len(stage), size)]


def _choices(spec: TableSpec, groups: list[Ranks], hosts: Sequence[object]) -> list[ShardRanks]:
    sharding, size = spec.sharding, len(groups[0])
    if len(groups) * size == 1:  # one process can run, test or serve any model
        return [ShardRanks()]
    if isinstance(sharding, TableWise):
        return _pick(spec, "rank", sharding.rank, [ShardRanks(rank) for rank in range(size)])
    if isinstance(sharding, TableRowWise):
        return _pick(spec, "host", sharding.host, _hosts(spec, sharding, groups, hosts))
    if isinstance(sharding, ColumnWise):
        parts = sharding.parts or min(size, spec.dim)
        if parts > size:
            raise table_error(spec.name, f"parts={parts}, but its shard group has {size} ranks")
        return [ShardRanks(first, parts, parts > 1) for first in range(size - parts + 1)]
    return [ShardRanks(0, size)]


def _pick(
    spec: TableSpec, option: str, chosen: int | None, choices: list[ShardRanks]
) -> list[ShardRanks]:
    if chosen is None:
        return choices
    if chosen >= len(choices):
        problem = f"{option}={chosen}, but its shard group has {option}s 0 to {len(choices) - 1}"
        raise table_error(spec.name, problem)
    return [choices[chosen]]


def _hosts(
    spec: TableSpec, sharding: TableRowWise, groups: list[Ranks], hosts: Sequence[object]
) -> list[ShardRanks]:
    size = len(groups[0])
    if (count := sharding.ranks_per_host) is not None:
        if size % count:
            raise table_error(spec.name, f"ranks_per_host={count} does not divide its {size} ranks")
        return [ShardRanks(first, count) for first in range(0, size, count)]
    runs = {tuple(len([*run]) for _, run in groupby(g, hosts.__getitem__)) for g in groups}
    if len(runs) > 1:
        advice = "set ranks_per_host, or a group_size that fits the hosts"
        raise table_error(spec.name, f"its replicas' groups span their hosts unalike; {advice}")
    (counts,) = runs
    return [ShardRanks(sum(counts[:host]), count) for host, count in enumerate(counts)]
