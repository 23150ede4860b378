"""Places tables on ranks, in process groups of our own.

Groups of our own keep table traffic out of the order of the dense collectives.
"""

import os
import socket
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from megatron_dynemb.config import TableSpec
from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.parallel import planning, shared_memory
from megatron_dynemb.parallel.channel import Channel
from megatron_dynemb.parallel.placement import ALONE, Placement, Site
from megatron_dynemb.parallel.planning import Ranks
from megatron_dynemb.parallel.sharded_table import ShardedTable

# For each default process group, the channels made so far, by their ranks and whether those share
# memory. None where this rank is no member.
_channels: WeakKeyDictionary[Any, dict[tuple[Ranks, bool], Channel | None]] = WeakKeyDictionary()


class _Report(NamedTuple):
    stage: object
    host: object
    specs: dict[str, TableSpec]  # of all the rank's tables
    unbound: set[str]
    problem: str | None


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    device = dist.get_backend_config(group).partition(":")[0]
    backend: Any = group._get_backend(torch.device(device))
    return backend.options._timeout


def bind(
    tables: Sequence[ShardedTable], site: Site, timeout: timedelta, problem: str | None = None
) -> list[str]:
    """Places the tables that have no place yet, and returns the names of all ranks' tables.

    Collective over all ranks of the job, also those without tables. If any passes a `problem`,
    or the ranks' definitions differ, all raise and nothing is placed.
    """
    unbound = {table.name: table for table in tables if table.bound is None}
    for name, table in unbound.items():
        if len(table.shard) and dist.get_world_size() > 1:
            advice = "it got rows before torch.distributed was set up; shard it first"
            problem = problem or str(table_error(name, advice))
    host = socket.gethostname(), os.environ.get("GROUP_RANK")  # torchrun's number of the node
    mine = _Report(site.stage, host, {t.name: t.spec for t in tables}, set(unbound), problem)
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, mine)

    stages: dict[object, list[int]] = {}
    for rank, report in enumerate(reports):
        stages.setdefault(report.stage, []).append(rank)
    _check_agreement(reports, stages, site.tie_stages)

    # Stages that are not tied have tables of their own, whatever their names.
    together = [list(stages.values())] if site.tie_stages else [[s] for s in stages.values()]
    hosts = [report.host for report in reports]
    plans = [planning.plan(_unplaced(reports, some), hosts, site.tp_size) for some in together]
    for name, plan in (item for each in plans for item in sorted(each.items())):
        spec = reports[plan.groups[0][0][0]].specs[name]
        channel, replicas, peers = _channels_of(spec, plan.groups, hosts, timeout)
        if channel is not None:
            table, copies = unbound[name], replicas or ALONE
            placement = Placement(
                site=site,
                channel=channel,
                column=channel.add(table),
                spread=plan.spread,
                replicas=copies,
                replica_column=copies.add(table),
                peers=peers or ALONE,
            )
            table.place(placement)
    return sorted({name for report in reports for name in report.specs})


def _unplaced(
    reports: list[_Report], stages: list[list[int]]
) -> dict[str, tuple[TableSpec, list[Ranks]]]:
    tables: dict[str, tuple[TableSpec, list[Ranks]]] = {}
    for ranks in stages:
        report = reports[ranks[0]]
        for name in report.unbound:
            tables.setdefault(name, (report.specs[name], []))[1].append(tuple(ranks))
    return dict(sorted(tables.items()))


def _channels_of(
    spec: TableSpec, groups: list[list[Ranks]], hosts: list[object], timeout: timedelta
) -> tuple[Channel | None, Channel | None, Channel | None]:
    """This rank's shard group, exact replicas and averaging peers, where it has any."""

    def channel(ranks: Ranks) -> Channel | None:
        near = len(ranks) > 1 and len({hosts[rank] for rank in ranks}) == 1
        return _channel(ranks, spec.exchange.shared_memory and near, timeout)

    def mine(all_ranks: Iterable[Ranks]) -> Channel | None:
        # Every rank must take part in making every group, in one order.
        return next(filter(None, [channel(ranks) for ranks in all_ranks]), None)

    def across(shard_groups: Iterable[Ranks]) -> list[Ranks]:
        return [tuple(sorted(ranks)) for ranks in zip(*shard_groups, strict=True)]

    everywhere = [group for stage in groups for group in stage]
    if spec.sharding.sync is None:
        return mine(everywhere), mine(across(everywhere)), None
    tied = [ranks for same_place in zip(*groups, strict=True) for ranks in across(same_place)]
    return mine(everywhere), mine(tied), mine(ranks for stage in groups for ranks in across(stage))


def _check_agreement(reports: list[_Report], stages: dict[object, list[int]], tied: bool) -> None:
    for rank, report in enumerate(reports):
        if report.problem is not None:
            raise TableError(f"{report.problem} (on rank {rank})")
        _check_one_transport(report.specs)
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


def _check_one_transport(specs: dict[str, TableSpec]) -> None:
    """With two, ranks that disagree or fail would wait on different ones, and hear nothing."""
    names = {spec.exchange.shared_memory: name for name, spec in specs.items()}
    if len(names) > 1:
        problem = f"it has Exchange.shared_memory and table {names[False]!r} does not"
        raise table_error(names[True], f"{problem}; set it on all of a model's tables, or on none")


def _backends() -> str:
    """gloo for the host, and for other devices what the default group has, such as NCCL."""
    pairs = (pair.split(":") for pair in dist.get_backend_config().split(","))
    others = [f"{device}:{name}" for device, name in pairs if device != "cpu" and name != "gloo"]
    return ",".join(["cpu:gloo", *others]) if others else "gloo"


def _channel(ranks: Ranks, shared: bool, timeout: timedelta) -> Channel | None:
    known = _channels.setdefault(dist.group.WORLD, {})
    if (ranks, shared) not in known:
        count = 2 if len(ranks) > 1 else 0
        groups = [dist.new_group(list(ranks), timeout, _backends()) for _ in range(count)]
        channel = None
        if dist.get_rank() in ranks:
            channel = Channel(ranks, ranks.index(dist.get_rank()), *groups)
            if shared:
                channel.share(shared_memory.connect(groups[0], timeout))
        known[ranks, shared] = channel
    return known[ranks, shared]
