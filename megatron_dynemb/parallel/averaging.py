"""Replicas that step alone, and now and then average the rows that any of them has changed.

Between syncs a replica evicts nothing. If it did, it would bring a first row into the average of a
key that the others have gone on training.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.config import LFU
from megatron_dynemb.parallel import bounds
from megatron_dynemb.parallel.channel import Channel, Transfer
from megatron_dynemb.parallel.groups import by_channel, describe, on_all_ranks
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.store import allocate

_WHAT = "a sync of replicas"  # without names, since tied stages may have different tables
_KEY, _USES, _HELD, _SCORE = range(4)  # what a replica says of a key


@dataclass(eq=False)
class Sync:
    """A snapshot that is being averaged, and all else that enters the table with it."""

    rows: dict[str, Tensor]
    counts: dict[str, Tensor]  # the admission counters of keys that no replica has stored
    handles: list[Any] = field(default_factory=list)  # shared by the tables of one reduction


def note_step(table: ShardedTable) -> None:
    """Logs the step's keys and their counted uses. It must precede admission."""
    uses = table.sums.array("uses")
    slots = uses.nonzero()[:, 0]
    table.drift.append(torch.stack([table.sums.keys[slots], uses[slots] - 1], 1))
    if len(table.drift) > 8:
        table.drift[:] = [torch.stack(_total_uses(torch.cat(table.drift)), 1)]


def _total_uses(log: Tensor) -> tuple[Tensor, Tensor]:
    keys, index = log[:, _KEY].unique(return_inverse=True)
    return keys, torch.zeros_like(keys).index_add_(0, index, log[:, _USES])


def after_step(tables: Sequence[ShardedTable]) -> None:
    """Starts the syncs that are due, and finishes those that block. Collective."""
    syncs = {table: sync for table in tables if table.drift and (sync := table.spec.sharding.sync)}
    due = [table for table, sync in syncs.items() if table.clock.steps % sync.every == 0]
    _start(due)
    finish([table for table in due if not syncs[table].asynchronous])


def sync_now(tables: Sequence[ShardedTable]) -> None:
    """Makes all replicas equal, between steps. Collective over all ranks that hold the tables."""
    tables = [table for table in tables if table.drift or table.sync is not None]

    def check(table: ShardedTable) -> None:
        table.check_no_gradient("its replicas cannot sync in mid-step")

    on_all_ranks(_WHAT, tables, check)
    for table in tables:
        table.end_working_set()
    finish(tables)
    _start([table for table in tables if table.drift])
    finish(tables)


def _start(tables: Sequence[ShardedTable]) -> None:
    syncs: dict[ShardedTable, Sync] = {}
    groups = by_channel(tables, "peers")
    for peers, group in groups:
        syncs |= _align(peers, group)

    def reserve(table: ShardedTable) -> None:
        table.shard.reserve_for(syncs[table].rows["keys"])

    on_all_ranks(_WHAT, tables, reserve)
    for peers, group in groups:
        by_hook: dict[Any, list[ShardedTable]] = {}
        for table in group:
            by_hook.setdefault(table.all_reduce_hook, []).append(table)
        for hook, together in by_hook.items():
            _reduce(peers, hook, {table: syncs[table] for table in together})
    for table, sync in syncs.items():
        table.sync, table.drift = sync, []


def _align(peers: Channel, tables: list[ShardedTable]) -> dict[ShardedTable, Sync]:
    """Replicas tell each other their changed keys, in one message for all tables."""
    what = describe("sync", tables)
    reports = [_report(table) for table in tables]
    latest = [table.clock.latest_score for table in tables]
    heads = [
        [len(r), bounds.NO_SCORE if s is None else s, 0, 0]
        for r, s in zip(reports, latest, strict=True)
    ]
    received = peers.gather(what, torch.cat([reports[0].new_tensor(heads), *reports]))
    sizes = [message[: len(tables), 0].tolist() for message in received]
    split = [message[len(tables) :].split(n) for message, n in zip(received, sizes, strict=True)]
    syncs = {}
    for i, table in enumerate(tables):
        score = max(int(message[i, 1]) for message in received)
        table.clock.latest_score = None if score == bounds.NO_SCORE else score
        table.counters.bytes_sent += reports[i].nbytes * (peers.size - 1)
        syncs[table] = _snapshot(table, reports[i], torch.cat([parts[i] for parts in split]))
    return syncs


def _report(table: ShardedTable) -> Tensor:
    keys, uses = _total_uses(torch.cat(table.drift))
    rows = table.shard.find(keys)
    held, scores = rows >= 0, bounds.scores_of(table.shard, rows)
    return torch.stack([keys, uses, held.long(), scores], 1)[held | (uses > 0)]


def _snapshot(table: ShardedTable, mine: Tensor, everyones: Tensor) -> Sync:
    """A replica that lacks a key brings what it would read: the first row, and fresh state."""
    keys, index = everyones[:, _KEY].unique(return_inverse=True)

    def merged(column: int, how: str) -> Tensor:
        values = everyones[:, column]
        return torch.zeros_like(keys).scatter_reduce_(0, index, values, how, include_self=False)

    uses, held, shard = merged(_USES, "sum"), merged(_HELD, "amax").bool(), table.shard
    rows = {"keys": keys[held], "weights": shard.read(keys[held])}
    found = shard.find(rows["keys"])
    if "state" in shard.planes:
        state = allocate((len(found), shard.planes["state"].width), torch.float32, shard.device)
        rows["state"] = state.fill_(shard.view.initial_state)
        state[found >= 0] = shard.planes["state"].take(found[found >= 0])
    if "scores" in shard.planes:
        rows["scores"] = merged(_SCORE, "amax")[held]
    if isinstance(table.spec.eviction, LFU):  # between syncs, its scores stand still
        rows["scores"] += uses[held]

    counts = {}
    if table.candidates is not None:
        uses[torch.searchsorted(keys, mine[:, _KEY].contiguous())] -= mine[:, _USES]
        waiting = keys[~held]
        totals = uses[~held] + bounds.counts_of(table.candidates, waiting)
        times = torch.full_like(waiting, table.clock.steps)
        counts = {"keys": waiting, "weights": totals, "scores": times}
    return Sync(rows, counts)


class _Mean:
    """The handle of a sum that becomes a mean. Older gloo has no average."""

    def __init__(self, peers: Channel, flat: Tensor) -> None:
        work = dist.all_reduce(flat, group=peers.bulk_group, async_op=True)
        self._transfer, self._size = Transfer(flat, work, what=_WHAT), peers.size

    def wait(self) -> None:
        self._transfer.wait().div_(self._size)


def _reduce(peers: Channel, hook: Any, syncs: dict[ShardedTable, Sync]) -> None:
    """Starts one average of all the snapshots. They are float32, whatever the rows are kept in."""
    places = [(t, s.rows, n) for t, s in syncs.items() for n in ("weights", "state") if n in s.rows]
    flat = torch.cat([rows[name].view(-1) for _, rows, name in places])
    views = flat.split([rows[name].numel() for _, rows, name in places])
    for (table, rows, name), view in zip(places, views, strict=True):
        rows[name] = view.view_as(rows[name])
        table.counters.bytes_sent += 2 * view.nbytes * (peers.size - 1) // peers.size  # in a ring
    if hook is None:
        handles = [_Mean(peers, flat)]
    else:
        returned = hook([rows[name] for _, rows, name in places], peers.bulk_group)
        handles = list(returned) if isinstance(returned, list | tuple) else [returned]
    shared = [handle for handle in handles if handle is not None]
    for sync in syncs.values():
        sync.handles = shared


def wait(tables: Sequence[ShardedTable]) -> None:
    """Waits for every pending handle, and forgets it. The tables stay as they are."""
    for table in tables:
        while table.sync is not None and table.sync.handles:
            table.sync.handles.pop(0).wait()


def finish(tables: Sequence[ShardedTable]) -> None:
    """Puts the averages into the tables, and evicts. Collective over the shard groups."""
    syncs = {table: table.sync for table in tables if table.sync is not None}
    wait(list(syncs))
    for table, sync in syncs.items():
        table.working.settle()
        table.sync, before = None, len(table.shard)
        table.shard.put({**sync.rows, "weights": _rounded(table, sync.rows)})
        table.key_counters.inserts += len(table.shard) - before
        if table.candidates is not None:
            table.candidates.erase(sync.rows["keys"])
            table.candidates.put(sync.counts)
        for working_set in {table.working, table.sums}:
            working_set.forget_row_numbers()
    bounds.enforce(list(syncs))


def _rounded(table: ShardedTable, records: dict[str, Tensor]) -> Tensor:
    """Stochastically, or a change on one replica of many would always be rounded away."""
    if table.spec.storage.dtype == torch.float32:
        return records["weights"]
    # The table may have moved while the average was under way.
    keys, rows = (records[name].to(table.device) for name in ("keys", "weights"))
    kernels.shard.round_averages(table.shard.view, keys, table.clock.steps, rows)
    return rows
