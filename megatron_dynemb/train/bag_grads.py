"""Sends the gradients of bags to the owners that have pooled them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.comm import bucketed
from megatron_dynemb.comm.group import Group
from megatron_dynemb.comm.transfer import Transfer
from megatron_dynemb.store import allocate
from megatron_dynemb.table.sharded_table import ShardedTable
from megatron_dynemb.table.step_state import PendingBagGrad

_Accumulate = Callable[[Mapping[int, Tensor]], None]


class _Entry(NamedTuple):
    table: ShardedTable
    pending: PendingBagGrad
    passes: list[int]  # on each rank


class _Destination(NamedTuple):
    accumulate: _Accumulate
    feature: int
    passes: int


def send(group: Group, label: str, tables: Sequence[ShardedTable]) -> None:
    """Gathers the gradients on the owners, which add them to their slots. Collective."""
    pairs = [(table, pending) for table in tables for pending in table.step.pending_bag_grads]
    if not pairs:
        return
    # A bag that ran no backward touches no row, so ranks first say how many each ran.
    mine = torch.tensor([pending.passes for _, pending in pairs], dtype=torch.int32, device="cpu")
    by_rank = group.all_gather_v(mine, label=f"{label}, after {len(pairs)} poolings")
    passes = torch.stack(by_rank, 1).tolist()
    entries = [_Entry(*pair, ran) for pair, ran in zip(pairs, passes, strict=True) if any(ran)]
    dtypes = [entry.table.spec.exchange.dtype for entry in entries]
    totals = [sum(compress(pending.num_bags, ran)) * table.dim for table, pending, ran in entries]
    started = [
        _start(group, [entries[i] for i in bucket])
        for bucket in bucketed.buckets(dtypes, totals, tables[0].spec.exchange.bucket_bytes)
    ]
    arrived: dict[tuple[_Accumulate, int], dict[int, Tensor]] = {}  # by lookup and pass
    for transfer, destinations, sizes in started:
        grads = transfer.wait().float().split_with_sizes(sizes)
        for (accumulate, feature, count), grad in zip(destinations, grads, strict=True):
            arrived.setdefault((accumulate, 0), {})[feature] = grad
            for later in range(1, count):  # only to count their uses
                arrived.setdefault((accumulate, later), {})[feature] = torch.zeros_like(grad)
    for (accumulate, _), grads_by_feature in arrived.items():
        accumulate(grads_by_feature)


def _start(group: Group, entries: list[_Entry]) -> tuple[Transfer, list[_Destination], list[int]]:
    """Starts one bucket. Also returns where the gradients that arrive belong, and their sizes."""
    others = [rank for rank in range(group.size) if rank != group.rank]
    dtype, device = entries[0].table.spec.exchange.dtype, entries[0].table.device
    grads_W: list[list[Tensor]] = [[] for _ in range(group.size)]
    destinations_W: list[list[_Destination]] = [[] for _ in range(group.size)]
    sizes_W: list[list[int]] = [[] for _ in range(group.size)]
    for table, pending, passes in entries:
        grad = pending.pop()
        for rank in others:
            if grad is not None and rank in pending.owners:
                grads_W[rank].append(grad)
                table.counters.add_bytes_sent(grad.numel() * dtype.itemsize)
            if pending.accumulate is not None and passes[rank]:
                feature = pending.first_part + rank
                destinations_W[rank].append(_Destination(pending.accumulate, feature, passes[rank]))
                sizes_W[rank].append(pending.num_bags[rank] * table.dim)
    message = torch.cat([allocate(0, torch.float32, device), *chain(*grads_W)]).to(dtype)
    send_counts = [sum(map(Tensor.numel, grads)) for grads in grads_W]
    transfer = group.all_to_all_single(message, send_counts, [*map(sum, sizes_W)], async_op=True)
    return transfer, [*chain(*destinations_W)], [*chain(*sizes_W)]
