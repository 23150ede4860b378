"""Gives new slots their rows: keys go to their owners, and rows come back.

Every function here is collective over the tables' shard group.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.parallel import columns, streams
from megatron_dynemb.parallel.channel import JOINED, Channel, Header
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.parallel.transfer import Transfer
from megatron_dynemb.parallel.working_set import WorkingSet
from megatron_dynemb.store import allocate


@dataclass(eq=False)
class Request:
    """Keys that have reached their owners. The rows may be read now, or after the step."""

    channel: Channel
    tables: list[ShardedTable]  # in the order of their columns
    first_slots: list[int]
    order: Tensor  # the slots that this rank asked for
    asked_WT: Tensor
    owed_WT: Tensor
    owed_keys: Tensor
    evaluating: bool = False


class _StartOver(Exception):
    """Raised on all ranks after the handshake, before anything is sent."""

    def __init__(self, joined: int = 0) -> None:
        self.joined = joined


class WorkingSetFull(_StartOver):
    """A rank must free its slots first."""


class PoolingWanted(_StartOver):
    """A rank would pool bags on their owners."""


def request_rows(
    channel: Channel,
    what: str,
    sets: dict[ShardedTable, WorkingSet],
    routes: kernels.Routes | None,
    header: Header,
) -> Request | None:
    """Sends the keys of new slots to their owners. Returns None if no rank needs a row."""
    if routes is None:
        if header.full:
            raise WorkingSetFull
        return None
    tables, views = list(sets), [working_set.view for working_set in sets.values()]
    asked_WT, order, keys = routes
    numbers = [table.placement.column for table in tables]
    header = header._replace(volume=keys.numel(), joinable=header.joinable and numbers[0])
    agreed = channel.agree(what, numbers, asked_WT, header)
    if agreed.pooling:
        raise PoolingWanted(agreed.joined)
    if agreed.full:
        raise WorkingSetFull(agreed.joined)
    request = None
    if agreed.volume:
        owed_keys = _exchange_keys(channel, keys, asked_WT, agreed.counts_WT)
        first_slots = [view.routed for view in views]
        request = Request(
            channel,
            tables,
            first_slots,
            order,
            asked_WT,
            agreed.counts_WT,
            owed_keys,
            agreed.evaluating,
        )
    for view in views:
        view.routed = view.size
    return request


def receive_rows(
    request: Request, sets: dict[ShardedTable, WorkingSet], *, asynchronous: bool
) -> None:
    """Answers the other ranks, and points this rank's slots at their answers."""
    tables = request.tables
    views = [sets[table].view for table in tables]
    asked_WT = request.asked_WT.numpy()
    words_WT = _expected_words(tables, asked_WT)
    try:
        transfer = _exchange_rows(request, words_WT.sum(1).tolist(), asynchronous)
    except BaseException:
        for view, first_slot in zip(views, request.first_slots, strict=True):
            view.routed = min(view.routed, first_slot)  # these slots have no rows: ask again
        raise
    received, starts_WT = transfer.received, kernels.exchange.starts_of(words_WT)
    kernels.exchange.point(
        views, torch.from_numpy(starts_WT), request.asked_WT, request.order, received
    )
    asked_T = asked_WT.sum(0)
    sent_T = 8 * (asked_T - asked_WT[request.channel.rank])
    on_arrival: list[Callable[[], None]] = []
    transfer = transfer._replace(then=on_arrival)
    for t, (table, count, sent) in enumerate(
        zip(tables, asked_T.tolist(), sent_T.tolist(), strict=True)
    ):
        working_set = sets[table]
        table.counters.bytes_sent += sent
        if table.outline is table.shard:
            working_set.buffers.append(received)
        else:
            first = table.placement.spread.first
            begin, count = (
                int(kernels.exchange.starts_of(asked_WT)[first, t]),
                int(asked_WT[first, t]),
            )
            spans = zip(starts_WT[:, t].tolist(), words_WT[:, t].tolist(), strict=True)
            answers = [received[start : start + words] for start, words in spans]
            slots = request.order[begin : begin + count]
            on_arrival.append(columns.point_at_whole_rows(table, working_set, slots, answers))
        working_set.buffered_rows += count
        if asynchronous:
            working_set.arriving.append((request.first_slots[t], transfer))
    if not asynchronous:
        transfer.wait()


def copy_own_rows(sets: list[WorkingSet], copies: list[int], evaluating: bool = False) -> None:
    """Gives a row to each new slot that this rank owns but cannot read in place. Sends nothing."""
    views = [working_set.view for working_set in sets]
    if any(copies):
        words = sum(count * s.row_words for count, s in zip(copies, sets, strict=True))
        buffer = allocate(words, torch.float32, sets[0].device)
        kernels.exchange.initialise(views, copies, evaluating, buffer)
        for count, working_set in zip(copies, sets, strict=True):
            working_set.buffers.append(buffer)
            working_set.buffered_rows += count
    for view in views:
        view.located = view.size


def serve_until_all_join(channel: Channel) -> None:
    """Answers the lookups of other ranks until they, too, have called this."""
    while (agreed := channel.agree(JOINED)).joined < channel.size:
        if agreed.volume == 0 or agreed.pooling or agreed.full:
            continue
        numbers = agreed.counts_WT.sum(0).nonzero()[:, 0]
        owed_WT = agreed.counts_WT[:, numbers].contiguous()
        nothing_WT = torch.zeros_like(owed_WT)
        tables = [channel.tables[number] for number in numbers.tolist()]
        device = channel.tables[agreed.column].device  # this rank may be asked for nothing
        with streams.on_its_own(device):
            none = allocate(0, torch.int64, device)
            keys = _exchange_keys(channel, none, nothing_WT, owed_WT)
            request = Request(
                channel, tables, [], none, nothing_WT, owed_WT, keys, agreed.evaluating
            )
            _exchange_rows(request, [0] * channel.size, asynchronous=False)


def _exchange_keys(channel: Channel, keys: Tensor, asked_WT: Tensor, owed_WT: Tensor) -> Tensor:
    sent, expected = (counts.numpy().sum(1).tolist() for counts in (asked_WT, owed_WT))
    return channel.all_to_all(keys, sent, expected).received


def _expected_words(tables: list[ShardedTable], asked_WT: np.ndarray) -> np.ndarray:
    words_WT = asked_WT * [table.working.row_words for table in tables]
    for t, table in enumerate(tables):
        if table.outline is not table.shard:
            words_WT[:, t] = asked_WT[:, t] * columns.words_by_rank(table)
    return words_WT


def _exchange_rows(request: Request, expected: list[int], asynchronous: bool) -> Transfer:
    tables, owed_WT = request.tables, request.owed_WT
    words_WT = owed_WT.numpy() * np.array([table.sums.row_words for table in tables], np.int64)
    sent = words_WT.sum(1).tolist()
    rows = allocate(sum(sent), torch.float32, request.owed_keys.device)
    shards = [table.shard.view for table in tables]
    kernels.exchange.serve(shards, request.evaluating, owed_WT, request.owed_keys, rows)
    away_T = words_WT.sum(0) - words_WT[request.channel.rank]
    for table, words in zip(tables, away_T.tolist(), strict=True):
        table.counters.bytes_sent += 4 * words
    return request.channel.all_to_all(rows, sent, expected, asynchronous=asynchronous)
