"""Cuts a gradient exchange into messages, and adds those that arrive to the owners' sums."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.parallel.channel import Channel, Header
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.store import allocate

Completion = Callable[[], None]


class Slots(NamedTuple):
    """Whose gradients to send: for each rank and set, a run of `order`."""

    sets: list[kernels.SetView]
    counts_WT: Tensor
    starts_WT: Tensor
    order: Tensor


class Bucket(NamedTuple):
    channel: Channel
    tables: list[ShardedTable]
    message: Tensor
    sent: list[int]
    expected: list[int]
    arriving_WT: Tensor

    def start(self) -> Completion:
        """Collective. Call the result to wait for the other ranks' gradients and add them."""
        channel, tables, message, sent, expected, arriving_WT = self
        try:
            transfer = channel.all_to_all(message, sent, expected, asynchronous=True)
        except BaseException as error:
            _note_loss(tables, error)
            raise

        def add() -> None:
            received = transfer.wait()
            try:
                for table, count in zip(tables, arriving_WT.sum(0).tolist(), strict=True):
                    table.sums.reserve_gradients(count)
                sums = [table.sums.view for table in tables]
                kernels.exchange.merge(sums, _narrow(tables), arriving_WT, received)
            except (RuntimeError, MemoryError) as error:
                # The others have moved on, and hear of it when all agree to take the step.
                _note_loss(tables, error)

        return add


def pack_buckets(
    channel: Channel,
    what: str,
    tables: list[ShardedTable],
    columns: list[int],
    slots: Slots,
    *,
    to_owners: bool,
) -> Iterator[Bucket]:
    """Agrees on the sizes, which is collective, and then moves the gradients into buckets.

    Each bucket takes the same share of every segment, which both ends can work out.
    """
    narrow, counts_WT = _narrow(tables), slots.counts_WT
    sizes = map(_record_bytes, tables, (table.sums.dim for table in tables))
    in_T = counts_WT.new_tensor(list(sizes))
    out_WT = in_T.repeat(channel.size, 1)
    for t, table in enumerate(tables):
        if to_owners and (spread := table.placement.spread).by_columns:
            widths = (len(spread.columns(rank, table.dim)) for rank in range(channel.size))
            out_WT[:, t] = in_T.new_tensor([_record_bytes(table, width) for width in widths])
    bytes_WT = counts_WT * out_WT
    agreed = channel.agree(what, columns, counts_WT, Header(volume=int(bytes_WT.sum())))
    for table, sent in zip(
        tables, (bytes_WT.sum(0) - bytes_WT[channel.rank]).tolist(), strict=True
    ):
        table.counters.bytes_sent += sent

    buckets = min(agreed.volume, 1)
    if limit := tables[0].spec.exchange.bucket_bytes:
        buckets = -(-agreed.volume // max(limit, *(_record_bytes(t, t.dim) for t in tables)))
    for i in range(buckets):
        skipped_WT = counts_WT * i // buckets
        leaving_WT = counts_WT * (i + 1) // buckets - skipped_WT
        arriving_WT = agreed.counts_WT * (i + 1) // buckets - agreed.counts_WT * i // buckets
        sent, expected = (leaving_WT * out_WT).sum(1).tolist(), (arriving_WT * in_T).sum(1).tolist()
        message = allocate(sum(sent), torch.uint8, slots.order.device)
        starts_WT = slots.starts_WT + skipped_WT
        kernels.exchange.pack(slots.sets, narrow, starts_WT, leaving_WT, slots.order, message)
        yield Bucket(channel, tables, message, sent, expected, arriving_WT)


def _note_loss(tables: list[ShardedTable], error: BaseException) -> None:
    for table in tables:
        table.lost = f"the exchange failed on this rank: {error}"


def _narrow(tables: list[ShardedTable]) -> list[bool]:
    return [table.spec.exchange.dtype == torch.bfloat16 for table in tables]


def _record_bytes(table: ShardedTable, columns: int) -> int:
    narrow = table.spec.exchange.dtype == torch.bfloat16
    return kernels.exchange.gradient_record_bytes(table.sums.view, columns, narrow)
