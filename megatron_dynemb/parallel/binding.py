"""Places tables on ranks, in process groups of our own.

Groups of our own keep table traffic out of the order of the dense collectives.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from megatron_dynemb.config import TableSpec
from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.parallel.channel import Channel
from megatron_dynemb.parallel.sharded_table import Placement, ShardedTable

Ranks = tuple[int, ...]

# For each default process group, the channels made so far; None where this rank is no member.
_channels: WeakKeyDictionary[Any, dict[Ranks, Channel | None]] = WeakKeyDictionary()


class Site(NamedTuple):
    """Where a rank stands."""

    stage: object
    """Ranks with equal stages shard their tables together."""
    timeout: timedelta
    mean_scale: float
    tp_rank: int = 0
    tie_stages: bool = False
    """Tables of one name on several stages are replicas of one table."""


class _Report(NamedTuple):
    stage: object
    specs: dict[str, TableSpec]  # of all the rank's tables
    unbound: set[str]
    problem: str | None


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    device = "cpu" if "gloo" in dist.get_backend_config(group) else "cuda"
    backend: Any = group._get_backend(torch.device(device))
    return backend.options._timeout


def bind(tables: Sequence[ShardedTable], site: Site, problem: str | None = None) -> list[str]:
    """Places the tables that have no place yet, and returns the names of all ranks' tables.

    Collective over all ranks of the job, also those without tables. If any passes a `problem`,
    or the ranks' definitions differ, all raise and nothing is placed.
    """
    unbound = sorted((t for t in tables if t.bound is None), key=lambda table: table.name)
    for table in unbound:
        if len(table.shard) and dist.get_world_size() > 1:
            advice = "it got rows before torch.distributed was set up; shard it first"
            problem = problem or str(table_error(table.name, advice))
    mine = _Report(site.stage, {t.name: t.spec for t in tables}, {t.name for t in unbound}, problem)
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, mine)

    stages: dict[object, list[int]] = {}
    for rank, report in enumerate(reports):
        stages.setdefault(report.stage, []).append(rank)
    _check_agreement(reports, stages, site.tie_stages)

    # Every rank must take part in making every group, in one order.
    groups: dict[str, tuple[Channel, Channel]] = {}
    alone = Channel()
    for name in sorted({name for report in reports for name in report.unbound}):
        holders = [tuple(ranks) for ranks in stages.values() if name in reports[ranks[0]].unbound]
        shards = [_channel(ranks, site.timeout) for ranks in holders]
        copies = zip(*holders, strict=True) if site.tie_stages else ()
        replicas = [_channel(ranks, site.timeout) for ranks in copies] or [alone]
        if name in mine.unbound:
            groups[name] = next(filter(None, shards)), next(filter(None, replicas))
    for table in unbound:
        channel, replica_channel = groups[table.name]
        table.end_working_set()
        table.bound = Placement(
            channel=channel,
            column=channel.add(table),
            replicas=replica_channel,
            replica_column=replica_channel.add(table),
            mean_scale=site.mean_scale,
            tp_rank=site.tp_rank,
        )
    return sorted({name for report in reports for name in report.specs})


def _check_agreement(reports: list[_Report], stages: dict[object, list[int]], tied: bool) -> None:
    for rank, report in enumerate(reports):
        if report.problem is not None:
            raise TableError(f"{report.problem} (on rank {rank})")
    first_seen: dict[object, int] = {}
    for rank, report in enumerate(reports):
        leader = stages[report.stage][0]
        for name in sorted(report.specs.keys() ^ reports[leader].specs.keys()):
            has, lacks = (rank, leader) if name in report.specs else (leader, rank)
            advice = "ranks that shard tables together must define the same ones"
            raise table_error(name, f"rank {has} has it and rank {lacks} does not; {advice}")
        for name, spec in report.specs.items():
            other = first_seen.setdefault(name if tied else (name, report.stage), rank)
            if differences := reports[other].specs[name].differences(spec):
                raise table_error(name, f"ranks {other} and {rank} define it with {differences}")
            if (name in report.unbound) != (name in reports[other].unbound):
                raise table_error(name, f"only one of ranks {other} and {rank} has sharded it")
            if len(stages[report.stage]) != len(stages[reports[other].stage]):
                raise table_error(name, "stages that share it must have equally many ranks")


def _channel(ranks: Ranks, timeout: timedelta) -> Channel | None:
    known = _channels.setdefault(dist.group.WORLD, {})
    if ranks not in known:
        count = 2 if len(ranks) > 1 else 0
        groups = [dist.new_group(list(ranks), timeout, backend="gloo") for _ in range(count)]
        member = dist.get_rank() in ranks
        known[ranks] = Channel(ranks, ranks.index(dist.get_rank()), *groups) if member else None
    return known[ranks]
