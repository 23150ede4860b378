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
    lookup: "Lookup | None" = None
    grad: Tensor | None = None
    """Of this rank's bags, flat, if another rank needs it."""

    def add(self, grad: Tensor) -> None:
        self.grad = grad.view(-1).clone() if self.grad is None else self.grad.add_(grad.view(-1))


class _Entry(NamedTuple):
    table: "ShardedTable"
    recording: Recording
    ran: list[bool]  # on each rank, whether there is a gradient


_Place = tuple["Lookup", int]  # and the number of its feature


def send(channel: Channel, what: str, tables: Sequence["ShardedTable"]) -> None:
    """Gathers the bags' gradients on the owners, which add them to their slots. Collective."""
    recorded = [(table, recording) for table in tables for recording in table.recordings]
    if not recorded:
        return
    # A bag that ran no backward touches no row, so ranks first say which did.
    mine = torch.tensor([recording.grad is not None for _, recording in recorded], device="cpu")
    ran = torch.stack(channel.gather(f"{what}, after {len(recorded)} poolings", mine), 1).tolist()
    entries = [_Entry(*pair, on) for pair, on in zip(recorded, ran, strict=True) if any(on)]
    dtypes = [entry.table.spec.exchange.dtype for entry in entries]
    sizes = [sum(compress(recording.bags, flags)) * t.dim for t, recording, flags in entries]
    started = [
        _start(channel, [entries[i] for i in bucket])
        for bucket in uneven.buckets(dtypes, sizes, tables[0].spec.exchange.bucket_bytes)
    ]
    by_lookup: dict[Lookup, dict[int, Tensor]] = {}
    for transfer, places, sizes in started:
        grads = transfer.wait().float().split_with_sizes(sizes)
        for (lookup, feature), grad in zip(places, grads, strict=True):
            by_lookup.setdefault(lookup, {})[feature] = grad
    for lookup, found in by_lookup.items():
        lookup.accumulate([*map(found.get, range(len(lookup)))])


def _start(channel: Channel, entries: list[_Entry]) -> tuple[Transfer, list[_Place], list[int]]:
    """Also returns where the gradients that arrive belong, and their sizes."""
    others = [rank for rank in range(channel.size) if rank != channel.rank]
    dtype, device = entries[0].table.spec.exchange.dtype, entries[0].table.device
    grads_W: list[list[Tensor]] = [[] for _ in range(channel.size)]
    places_W: list[list[_Place]] = [[] for _ in range(channel.size)]
    sizes_W: list[list[int]] = [[] for _ in range(channel.size)]
    for table, recording, ran in entries:
        grad, recording.grad = recording.grad, None
        for rank in others:
            if grad is not None and rank in recording.owners:
                grads_W[rank].append(grad)
                table.counters.bytes_sent += grad.numel() * dtype.itemsize
            if recording.lookup is not None and ran[rank]:
                places_W[rank].append((recording.lookup, recording.first + rank))
                sizes_W[rank].append(recording.bags[rank] * table.dim)
    message = torch.cat([allocate(0, torch.float32, device), *chain(*grads_W)]).to(dtype)
    sent = [sum(map(Tensor.numel, grads)) for grads in grads_W]
    transfer = channel.all_to_all(message, sent, [*map(sum, sizes_W)], asynchronous=True)
    return transfer, [*chain(*places_W)], [*chain(*sizes_W)]
