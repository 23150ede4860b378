"""The gradients of bags that were pooled on their owners, from backward until they are sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from megatron_dynemb.parallel import uneven
from megatron_dynemb.parallel.channel import Channel
from megatron_dynemb.store import allocate

if TYPE_CHECKING:
    from megatron_dynemb.parallel.lookup import Lookup
    from megatron_dynemb.parallel.sharded_table import ShardedTable


@dataclass(eq=False)
class Recording:
    """One feature of one lookup. All ranks of the shard group have one for it."""

    layout: uneven.Layout
    lookup: "Lookup | None"
    """On an owner, its part of each rank's bags, beside those of the other features."""
    first: int
    """The number of rank 0's bags among that lookup's features. The other ranks' follow."""
    grad: Tensor | None = None
    """Of this rank's own bags."""

    def add(self, grad: Tensor) -> None:
        self.grad = grad if self.grad is None else self.grad.add_(grad)


def send(channel: Channel, what: str, tables: Sequence["ShardedTable"]) -> None:
    """Gathers the bags' gradients on the owners, which add them to their slots. Collective."""
    entries = [(table, recording) for table in tables for recording in table.recordings]
    if not entries:
        return
    # A bag that ran no backward touches no row, so ranks first say which did.
    mine = torch.tensor([recording.grad is not None for _, recording in entries], device="cpu")
    ran = torch.stack(channel.gather(f"{what}, after {len(entries)} poolings", mine), 1).tolist()
    ready = [(*entry, flags) for entry, flags in zip(entries, ran, strict=True) if any(flags)]
    blocks, layouts = [], []
    for table, recording, flags in ready:
        grad, recording.grad = recording.grad, None
        grad = allocate((0, table.dim), torch.float32, table.device) if grad is None else grad
        blocks.append(grad.to(table.spec.exchange.dtype))
        rows, owners = recording.layout
        layouts.append(
            uneven.Layout([n * flag for n, flag in zip(rows, flags, strict=True)], owners)
        )
        table.counters.bytes_sent += blocks[-1].nbytes * (len(owners) - (channel.rank in owners))
    bucket_bytes = tables[0].spec.exchange.bucket_bytes
    gathered = uneven.all_gather(channel, blocks, layouts, bucket_bytes=bucket_bytes)
    by_lookup: dict[Lookup, dict[int, Tensor]] = {}
    for (_, recording, flags), layout, grads in zip(ready, layouts, gathered, strict=True):
        if recording.lookup is not None:
            by_rank = enumerate(grads.float().split(list(layout.rows)))
            found = {recording.first + rank: grad for rank, grad in by_rank if flags[rank]}
            by_lookup.setdefault(recording.lookup, {}).update(found)
    for lookup, found in by_lookup.items():
        lookup.accumulate([found.get(feature) for feature in range(len(lookup))])
