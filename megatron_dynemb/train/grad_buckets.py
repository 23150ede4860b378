"""Cuts a gradient exchange into messages, and adds those that arrive to the owners' gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.comm.group import Group
from megatron_dynemb.comm.handshake import Header
from megatron_dynemb.store import allocate
from megatron_dynemb.table.sharded_table import ShardedTable

Completion = Callable[[], None]


class Slots(NamedTuple):
    """The slots whose gradients are sent: for each rank and set, a run of `order`."""

    sets: list[kernels.SetView]
    counts_WT: Tensor
    starts_WT: Tensor
    order: Tensor


class Bucket(NamedTuple):
    group: Group
    tables: list[ShardedTable]
    message: Tensor
    send_counts: list[int]
    recv_counts: list[int]
    arriving_WT: Tensor

    def start(self) -> Completion:
        """Starts the all-to-all. Call the result to wait for the gradients, and to add them."""
        group, tables, message, send_counts, recv_counts, arriving_WT = self
        try:
            transfer = group.all_to_all_single(message, send_counts, recv_counts, async_op=True)
        except BaseException as error:
            _note_loss(tables, error)
            raise

        def add() -> None:
            received = transfer.wait()
            try:
                for table, count in zip(tables, arriving_WT.sum(0).tolist(), strict=True):
                    table.step.owner_grads.reserve_gradients(count)
                sets = [table.step.owner_grads.view for table in tables]
                kernels.grads.merge(sets, _in_bfloat16(tables), arriving_WT, received)
            except (RuntimeError, MemoryError) as error:
                # The others have moved on, and hear of it in the handshake before the update.
                _note_loss(tables, error)

        return add


def pack_buckets(
    group: Group,
    label: str,
    tables: list[ShardedTable],
    table_indices: list[int],
    slots: Slots,
    *,
    to_owners: bool,
) -> Iterator[Bucket]:
    """Shakes hands on the sizes, which is collective, and then moves the gradients into buckets.

    Each bucket takes the same share of every segment, which both ends can work out.
    """
    bfloat16, counts_WT = _in_bfloat16(tables), slots.counts_WT
    sizes = map(_record_bytes, tables, (table.step.owner_grads.dim for table in tables))
    recv_record_T = counts_WT.new_tensor(list(sizes))
    send_record_WT = recv_record_T.repeat(group.size, 1)
    for t, table in enumerate(tables):
        if to_owners and (shard_ranks := table.placement.shard_ranks).by_columns:
            widths = (len(shard_ranks.columns(rank, table.dim)) for rank in range(group.size))
            send_record_WT[:, t] = recv_record_T.new_tensor(
                [_record_bytes(table, width) for width in widths]
            )
    bytes_WT = counts_WT * send_record_WT
    header, device = Header(volume=int(bytes_WT.sum())), slots.order.device
    handshake = group.handshake(label, table_indices, counts_WT, header, device=device)
    away_T = bytes_WT.sum(0) - bytes_WT[group.rank]
    for table, size in zip(tables, away_T.tolist(), strict=True):
        table.counters.add_bytes_sent(size)

    buckets = min(handshake.volume, 1)
    if limit := tables[0].spec.exchange.bucket_bytes:
        buckets = -(-handshake.volume // max(limit, *(_record_bytes(t, t.dim) for t in tables)))
    for i in range(buckets):
        skipped_WT = counts_WT * i // buckets
        leaving_WT = counts_WT * (i + 1) // buckets - skipped_WT
        arriving_WT = (
            handshake.recv_counts_WT * (i + 1) // buckets - handshake.recv_counts_WT * i // buckets
        )
        send_counts = (leaving_WT * send_record_WT).sum(1).tolist()
        recv_counts = (arriving_WT * recv_record_T).sum(1).tolist()
        message = allocate(sum(send_counts), torch.uint8, device)
        starts_WT = slots.starts_WT + skipped_WT
        kernels.grads.pack(slots.sets, bfloat16, starts_WT, leaving_WT, slots.order, message)
        yield Bucket(group, tables, message, send_counts, recv_counts, arriving_WT)


def _note_loss(tables: list[ShardedTable], error: BaseException) -> None:
    for table in tables:
        table.step.mark_lost(f"the exchange failed on this rank: {error}")


def _in_bfloat16(tables: list[ShardedTable]) -> list[bool]:
    return [table.spec.exchange.dtype == torch.bfloat16 for table in tables]


def _record_bytes(table: ShardedTable, columns: int) -> int:
    bfloat16 = table.spec.exchange.dtype == torch.bfloat16
    return kernels.grads.record_bytes(table.step.owner_grads.view, columns, bfloat16)
