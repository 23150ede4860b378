"""The gradients of bags that other ranks have pooled, from backward until they are sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.parallel import uneven
from megatron_dynemb.parallel.channel import Channel
from megatron_dynemb.parallel.transfer import Transfer
from megatron_dynemb.store import allocate

if TYPE_CHECKING:
    from megatron_dynemb.parallel.lookup import Lookup
    from megatron_dynemb.parallel.sharded_table import ShardedTable


@dataclass(slots=True, eq=False)
class Recording:
    """One feature of one lookup. All ranks of the shard group have one for it."""

    bags: list[int]
    """Of each rank."""
    owners: range
    first: int
    """On an owner, the number of rank 0's part among `lookup`'s features. The others follow."""
    travels: bool
    """Another rank owns some of it."""
    lookup: "Lookup | None" = None
    grad: Tensor | None = None
    """Of this rank's bags, flat, if it travels."""
    passes: int = 0
    """The backwards that it is the sum of. Each is a use of the bags' keys."""

    def add(self, grad: Tensor) -> None:
        self.grad = grad.view(-1).clone() if self.grad is None else self.grad.add_(grad.view(-1))
        self.passes += 1

    def take(self) -> Tensor | None:
        grad, self.grad, self.passes = self.grad, None, 0
        return grad


class _Entry(NamedTuple):
    table: "ShardedTable"
    recording: Recording
    passes: list[int]  # on each rank


class _Place(NamedTuple):
    lookup: "Lookup"
    feature: int
    passes: int


def send(channel: Channel, what: str, tables: Sequence["ShardedTable"]) -> None:
    """Gathers the bags' gradients on the owners, which add them to their slots. Collective."""
    recorded = [(table, recording) for table in tables for recording in table.recordings]
    if not recorded:
        return
    # A bag that ran no backward touches no row, so ranks first say how many each ran.
    mine = torch.tensor([r.passes for _, r in recorded], dtype=torch.int32, device="cpu")
    ran = torch.stack(channel.gather(f"{what}, after {len(recorded)} poolings", mine), 1).tolist()
    entries = [_Entry(*pair, on) for pair, on in zip(recorded, ran, strict=True) if any(on)]
    dtypes = [entry.table.spec.exchange.dtype for entry in entries]
    totals = [sum(compress(recording.bags, passes)) * t.dim for t, recording, passes in entries]
    started = [
        _start(channel, [entries[i] for i in bucket])
        for bucket in uneven.buckets(dtypes, totals, tables[0].spec.exchange.bucket_bytes)
    ]
    arrived: dict[tuple[Lookup, int], dict[int, Tensor]] = {}  # by lookup and pass
    for transfer, places, sizes in started:
        grads = transfer.wait().float().split_with_sizes(sizes)
        for (lookup, feature, passes), grad in zip(places, grads, strict=True):
            arrived.setdefault((lookup, 0), {})[feature] = grad
            for later in range(1, passes):  # only to count their uses
                arrived.setdefault((lookup, later), {})[feature] = torch.zeros_like(grad)
    for (lookup, _), found in arrived.items():
        lookup.accumulate_some(found)


def _start(channel: Channel, entries: list[_Entry]) -> tuple[Transfer, list[_Place], list[int]]:
    """Also returns where the gradients that arrive belong, and their sizes."""
    others = [rank for rank in range(channel.size) if rank != channel.rank]
    dtype, device = entries[0].table.spec.exchange.dtype, entries[0].table.device
    grads_W: list[list[Tensor]] = [[] for _ in range(channel.size)]
    places_W: list[list[_Place]] = [[] for _ in range(channel.size)]
    sizes_W: list[list[int]] = [[] for _ in range(channel.size)]
    for table, recording, passes in entries:
        grad = recording.take()
        for rank in others:
            if grad is not None and rank in recording.owners:
                grads_W[rank].append(grad)
                table.counters.bytes_sent += grad.numel() * dtype.itemsize
            if recording.lookup is not None and passes[rank]:
                feature = recording.first + rank
                places_W[rank].append(_Place(recording.lookup, feature, passes[rank]))
                sizes_W[rank].append(recording.bags[rank] * table.dim)
    message = torch.cat([allocate(0, torch.float32, device), *chain(*grads_W)]).to(dtype)
    sent = [sum(map(Tensor.numel, grads)) for grads in grads_W]
    transfer = channel.all_to_all(message, sent, [*map(sum, sizes_W)], asynchronous=True)
    return transfer, [*chain(*places_W)], [*chain(*sizes_W)]
