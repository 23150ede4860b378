"""Replicas that step alone, and now and then average the rows that any of them has changed.

Between syncs a replica evicts nothing. If it did, it would bring an initial value into the average
of a key that the others have gone on training.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.comm.group import Group, raise_on_all_ranks
from megatron_dynemb.comm.transfer import Transfer
from megatron_dynemb.config import LFU, AllReduceHook
from megatron_dynemb.policies import admission, eviction
from megatron_dynemb.store import NO_SCORE, Records, allocate
from megatron_dynemb.table.groups import all_groups, by_group, label_of
from megatron_dynemb.table.replica_state import PendingAverage
from megatron_dynemb.table.sharded_table import ShardedTable

_LABEL = "a sync of replicas"  # without names, since tied stages may have different tables
_KEY, _USES, _STORED, _SCORE = range(4)  # the columns of what a replica reports of its dirty keys


class _Snapshot(NamedTuple):
    """This replica's values of all replicas' dirty keys."""

    rows: Records
    admission_counts: Records


def log_dirty_keys(table: ShardedTable) -> None:
    """Logs the step's keys and their counted uses. It must precede admission."""
    grads = table.step.owner_grads
    slots = grads.touched_slots()
    table.replica.log_step(grads.keys[slots], grads.array("uses")[slots] - 1)


def after_step(tables: Sequence[ShardedTable]) -> None:
    """Starts the syncs that are due, and finishes those that block. Collective over all holders."""
    options = {t: sync for t in tables if t.replica.is_dirty and (sync := t.spec.sharding.sync)}
    due = [table for table, sync in options.items() if table.clock.steps % sync.every == 0]
    _start(due)
    finish([table for table in due if not options[table].asynchronous])


def sync_now(tables: Sequence[ShardedTable]) -> None:
    """Makes all replicas equal, between steps. Collective over all ranks that hold the tables."""
    tables = [table for table in tables if not table.replica.in_sync]
    with raise_on_all_ranks(_LABEL, *all_groups(tables)):
        for table in tables:
            table.step.check_no_gradient("its replicas cannot sync in mid-step")
    for table in tables:
        table.step.end()
    finish(tables)
    _start([table for table in tables if table.replica.is_dirty])
    finish(tables)


def _start(tables: Sequence[ShardedTable]) -> None:
    if not tables:
        return
    snapshots: dict[ShardedTable, _Snapshot] = {}
    groups = by_group(tables, "averaging_group")
    for group, members in groups:
        snapshots |= _take_snapshots(group, members)
    with raise_on_all_ranks(_LABEL, *all_groups(tables)):
        for table in tables:
            table.shard.reserve_for(snapshots[table].rows["keys"])
    handles: dict[ShardedTable, list[Any]] = {}
    for group, members in groups:
        by_hook: dict[AllReduceHook | None, dict[ShardedTable, Records]] = {}
        for table in members:
            by_hook.setdefault(table.replica.hook, {})[table] = snapshots[table].rows
        for hook, rows in by_hook.items():
            handles |= dict.fromkeys(rows, _start_reduction(group, hook, rows))
    for table, snapshot in snapshots.items():
        table.replica.begin_average(PendingAverage(*snapshot, handles[table]))


def _take_snapshots(group: Group, tables: list[ShardedTable]) -> dict[ShardedTable, _Snapshot]:
    """Replicas tell each other their dirty keys and their time, in one message for all tables."""
    reports = [_report(table) for table in tables]
    heads = [
        [len(report), NO_SCORE if t.clock.latest_score is None else t.clock.latest_score, 0, 0]
        for t, report in zip(tables, reports, strict=True)
    ]
    mine = torch.cat([reports[0].new_tensor(heads), *reports])
    received = group.all_gather_v(mine, label=label_of("sync", tables))
    sizes = [message[: len(tables), 0].tolist() for message in received]
    split = [message[len(tables) :].split(n) for message, n in zip(received, sizes, strict=True)]
    snapshots = {}
    for i, table in enumerate(tables):
        if (score := max(int(message[i, 1]) for message in received)) != NO_SCORE:
            table.clock.note_score(score)
        table.counters.add_bytes_sent(reports[i].nbytes * (group.size - 1))
        snapshots[table] = _snapshot(table, reports[i], torch.cat([parts[i] for parts in split]))
    return snapshots


def _report(table: ShardedTable) -> Tensor:
    keys, uses = table.replica.dirty_keys()
    rows = table.shard.find(keys)
    stored, scores = rows >= 0, table.shard.scores_of(rows)
    return torch.stack([keys, uses, stored.long(), scores], 1)[stored | (uses > 0)]


def _snapshot(table: ShardedTable, mine: Tensor, everyones: Tensor) -> _Snapshot:
    """A replica that lacks a key brings what it would read: the initial value, and fresh state."""
    keys, index = everyones[:, _KEY].unique(return_inverse=True)

    def merged(column: int, how: str) -> Tensor:
        values = everyones[:, column]
        return torch.zeros_like(keys).scatter_reduce_(0, index, values, how, include_self=False)

    uses, stored, shard = merged(_USES, "sum"), merged(_STORED, "amax").bool(), table.shard
    rows = {"keys": keys[stored], "weights": shard.read(keys[stored])}
    found = shard.find(rows["keys"])
    if "state" in shard.fields:
        state = allocate((len(found), shard.fields["state"].width), torch.float32, shard.device)
        rows["state"] = state.fill_(shard.view.initial_state)
        state[found >= 0] = shard.fields["state"].take(found[found >= 0])
    if "scores" in shard.fields:
        rows["scores"] = merged(_SCORE, "amax")[stored]
    if isinstance(table.spec.eviction, LFU):  # between syncs, its scores stand still
        rows["scores"] += uses[stored]

    counts = {}
    if table.admission_counts is not None:
        uses[torch.searchsorted(keys, mine[:, _KEY].contiguous())] -= mine[:, _USES]
        waiting = keys[~stored]
        totals = uses[~stored] + admission.counts_of(table.admission_counts, waiting)
        times = torch.full_like(waiting, table.clock.steps)
        counts = {"keys": waiting, "weights": totals, "scores": times}
    return _Snapshot(rows, counts)


class _Mean:
    """The handle of a sum that becomes a mean. Older gloo has no average."""

    def __init__(self, transfer: Transfer, count: int) -> None:
        self._transfer, self._count = transfer, count

    def wait(self) -> None:
        self._transfer.wait().div_(self._count)


def _start_reduction(
    group: Group, hook: AllReduceHook | None, snapshots: dict[ShardedTable, Records]
) -> list[Any]:
    """Starts one float32 average of all the snapshots, in place, and returns its handles."""
    places = [
        (t, r, name) for t, r in snapshots.items() for name in ("weights", "state") if name in r
    ]
    flat = torch.cat([rows[name].view(-1) for _, rows, name in places])
    views = flat.split([rows[name].numel() for _, rows, name in places])
    for (table, rows, name), view in zip(places, views, strict=True):
        rows[name] = view.view_as(rows[name])
        table.counters.add_bytes_sent(2 * view.nbytes * (group.size - 1) // group.size)  # in a ring
    if hook is None:
        work = dist.all_reduce(flat, group=group.async_process_group, async_op=True)
        return [_Mean(Transfer(flat, work, label=_LABEL), group.size)]
    returned = hook([rows[name] for _, rows, name in places], group.async_process_group)
    handles = returned if isinstance(returned, list | tuple) else [returned]
    return [handle for handle in handles if handle is not None]


def wait(tables: Sequence[ShardedTable]) -> None:
    """Waits for the reductions that are under way. The tables stay as they are."""
    for table in tables:
        if table.replica.pending is not None:
            table.replica.wait()


def finish(tables: Sequence[ShardedTable]) -> None:
    """Puts the averages into the tables, and evicts. Collective over the shard groups."""
    averages = {t: t.replica.pending for t in tables if t.replica.pending is not None}
    wait(list(averages))
    for table, average in averages.items():
        table.step.working_set.join_side_stream()
        table.replica.end_average()
        before = len(table.shard)
        table.shard.put({**average.rows, "weights": _rounded(table, average.rows)})
        table.key_counters.add(inserts=len(table.shard) - before)
        if table.admission_counts is not None:
            table.admission_counts.erase(average.rows["keys"])
            table.admission_counts.put(average.admission_counts)
        for working_set in {table.step.working_set, table.step.owner_grads}:
            working_set.forget_row_numbers()
    eviction.evict(list(averages))


def _rounded(table: ShardedTable, records: Records) -> Tensor:
    """Rounds stochastically, or a change on one replica of many would always be rounded away."""
    if table.spec.storage.dtype == torch.float32:
        return records["weights"]
    # The table may have moved while the average was under way.
    keys, rows = (records[name].to(table.device) for name in ("keys", "weights"))
    kernels.shard.round_averages(table.shard.view, keys, table.clock.steps, rows)
    return rows
