"""Gives new slots their rows: keys go to their owners, and rows come back.

Functions that take a group are collective over it. It is the tables' shard group.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.comm import streams
from megatron_dynemb.comm.group import Group
from megatron_dynemb.comm.handshake import JOINED, Handshake
from megatron_dynemb.comm.transfer import Transfer
from megatron_dynemb.kernels.lookup import Routes, segment_starts
from megatron_dynemb.policies import column_wise
from megatron_dynemb.store import WorkingSet, allocate
from megatron_dynemb.table.groups import table_at
from megatron_dynemb.table.sharded_table import ShardedTable
from megatron_dynemb.table.step_state import KeyRequest

Sets = dict[ShardedTable, WorkingSet]
"""The tables of one message, in its order, each with the set whose slots need rows."""


def send_keys(
    group: Group, sets: Sets, routes: Routes | None, handshake: Handshake
) -> KeyRequest | None:
    """Sends the keys of new slots to their owners. Returns None if no rank needs a row."""
    if routes is None:
        return None
    request = None
    if handshake.volume:
        request = KeyRequest(
            first_slots=[working_set.view.routed for working_set in sets.values()],
            slots=routes.slots,
            send_counts_WT=routes.counts_WT,
            recv_counts_WT=handshake.recv_counts_WT,
            received_keys=_exchange_keys(group, routes.keys, routes.counts_WT, handshake),
            evaluating=handshake.evaluating,
        )
    for working_set in sets.values():
        working_set.mark_routed(working_set.view.size)
    return request


def _exchange_keys(group: Group, keys: Tensor, counts_WT: Tensor, handshake: Handshake) -> Tensor:
    send_counts, recv_counts = (
        c.numpy().sum(1).tolist() for c in (counts_WT, handshake.recv_counts_WT)
    )
    return group.all_to_all_single(keys, send_counts, recv_counts).received


def exchange_rows(group: Group, sets: Sets, request: KeyRequest, *, background: bool) -> None:
    """Serves the keys that this rank has received, and points its slots at the rows it gets."""
    tables, requested_WT = list(sets), request.send_counts_WT.numpy()
    words_WT = _words_to_receive(tables, requested_WT)
    try:
        transfer = _serve(group, tables, request, words_WT.sum(1).tolist(), background)
    except BaseException:
        for working_set, first_slot in zip(sets.values(), request.first_slots, strict=True):
            # These slots have no rows, so a later lookup must ask again.
            working_set.mark_routed(min(working_set.view.routed, first_slot))
        raise
    received, starts_WT = transfer.received, segment_starts(words_WT)
    views = [working_set.view for working_set in sets.values()]
    kernels.lookup.point_at_rows(
        views, torch.from_numpy(starts_WT), request.send_counts_WT, request.slots, received
    )
    on_arrival: list[Callable[[], None]] = []
    transfer = transfer._replace(then=on_arrival)
    counts, own = requested_WT.sum(0).tolist(), requested_WT[group.rank].tolist()
    for t, (table, working_set) in enumerate(sets.items()):
        table.counters.add_bytes_sent(8 * (counts[t] - own[t]))
        if table.is_column_wise:
            first = table.placement.shard_ranks.first
            slots = request.slots[segment_starts(requested_WT)[first, t] :][
                : requested_WT[first, t]
            ]
            spans = zip(starts_WT[:, t].tolist(), words_WT[:, t].tolist(), strict=True)
            parts = [received[start : start + words] for start, words in spans]
            on_arrival.append(column_wise.point_at_whole_rows(table, working_set, slots, parts))
        else:
            working_set.keep_alive(received, counts[t])
        if background:
            working_set.expect(request.first_slots[t], transfer)
    if not background:
        transfer.wait()


def _words_to_receive(tables: list[ShardedTable], requested_WT: np.ndarray) -> np.ndarray:
    words_WT = requested_WT * [table.step.working_set.row_words for table in tables]
    for t, table in enumerate(tables):
        if table.is_column_wise:
            words_WT[:, t] = requested_WT[:, t] * column_wise.words_by_rank(table)
    return words_WT


def _serve(
    group: Group,
    tables: list[ShardedTable],
    request: KeyRequest,
    recv_counts: list[int],
    background: bool,
) -> Transfer:
    counts_WT, keys = request.recv_counts_WT, request.received_keys
    words_T = np.array([table.step.owner_grads.row_words for table in tables], np.int64)
    words_WT = counts_WT.numpy() * words_T
    send_counts = words_WT.sum(1).tolist()
    rows = allocate(sum(send_counts), torch.float32, keys.device)
    shards = [table.shard.view for table in tables]
    kernels.lookup.serve_rows(shards, request.evaluating, counts_WT, keys, rows)
    away_T = words_WT.sum(0) - words_WT[group.rank]
    for table, words in zip(tables, away_T.tolist(), strict=True):
        table.counters.add_bytes_sent(4 * words)
    return group.all_to_all_single(rows, send_counts, recv_counts, background=background)


def copy_local_rows(sets: list[WorkingSet], copies: list[int], evaluating: bool = False) -> None:
    """Gives a row to each new slot that this rank owns but cannot read in place.

    Those are keys that are not stored, and rows of the host tier.
    """
    if any(copies):
        words = sum(count * s.row_words for count, s in zip(copies, sets, strict=True))
        buffer = allocate(words, torch.float32, sets[0].device)
        kernels.lookup.copy_local_rows([s.view for s in sets], copies, evaluating, buffer)
        for count, working_set in zip(copies, sets, strict=True):
            working_set.keep_alive(buffer, count)
    for working_set in sets:
        working_set.mark_located()


@contextmanager
def in_background(sets: Sets, world: int, inputs: object) -> Iterator[None]:
    """On a GPU, runs a fetch on the side stream. Each set waits for it before it reads a new slot.

    The `inputs`, the sets' slots and the shards outlive that wait, even if the model is dropped.
    """
    if (device := next(iter(sets)).device) == kernels.HOST:
        yield
        return
    views = [working_set.view for working_set in sets.values()]
    first_slots = [min(v.located, v.routed) if world > 1 else v.located for v in views]
    with streams.on_side_stream(device):
        yield
    memory = [(table.shard, working_set.memory) for table, working_set in sets.items()]
    work = streams.SideWork(device, (inputs, memory))
    for working_set, first_slot in zip(sets.values(), first_slots, strict=True):
        # First, since putting column-wise rows together needs what the side stream has written.
        working_set.expect(first_slot, work, before_others=True)


def serve_until_all_join(group: Group) -> None:
    """Answers the lookups of other ranks until they, too, have called this."""
    while True:
        with streams.on_thread_stream(group.handshake_device):
            handshake = group.handshake(JOINED)
        if handshake.joined == group.size:
            return
        if handshake.volume and not (handshake.pooling or handshake.full):
            _serve_only(group, handshake)


def _serve_only(group: Group, handshake: Handshake) -> None:
    indices = handshake.recv_counts_WT.sum(0).nonzero()[:, 0].tolist()
    counts_WT = handshake.recv_counts_WT[:, indices].contiguous()
    zeros_WT, tables = torch.zeros_like(counts_WT), [table_at(group, i) for i in indices]
    device = table_at(group, handshake.table_index).device  # it may be asked for nothing
    with streams.on_thread_stream(device):
        none = allocate(0, torch.int64, device)
        keys = _exchange_keys(group, none, zeros_WT, handshake)
        request = KeyRequest([], none, zeros_WT, counts_WT, keys, handshake.evaluating)
        _serve(group, tables, request, [0] * group.size, background=False)
