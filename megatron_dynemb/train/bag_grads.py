"""Sends the gradients of bags to the owners that have pooled them.

Suffixes: F counts the pending gradients, one for each feature of each lookup, and P their parts.
"""

import hashlib
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from megatron_dynemb.comm.group import Group
from megatron_dynemb.comm.handshake import Header
from megatron_dynemb.kernels import address, bags
from megatron_dynemb.kernels.lookup import segment_starts
from megatron_dynemb.store import allocate
from megatron_dynemb.table.sharded_table import ShardedTable
from megatron_dynemb.table.step_state import OwnedFeature, PendingBagGrad
from megatron_dynemb.train.bag_routing import PartList

_Entry = tuple[ShardedTable, PendingBagGrad]


def send(group: Group, label: str, tables: Sequence[ShardedTable]) -> None:
    """Gathers the gradients on the owners, which add them to their slots. Collective."""
    entries = [(table, pending) for table in tables for pending in table.step.pending_bag_grads]
    if not entries:
        return
    passes_WF, volume = _handshake(group, label, entries)
    limit = tables[0].spec.exchange.bucket_bytes
    num_buckets = -(-volume // max(limit, 4)) if limit else min(volume, 1)
    for dtype in dict.fromkeys(table.spec.exchange.dtype for table in tables):
        of_type_F = np.array([table.spec.exchange.dtype == dtype for table, _ in entries])
        chosen_F = of_type_F & passes_WF.any(0)
        if chosen := list(compress(entries, chosen_F)):
            _send_of_one_type(group, chosen, passes_WF[:, chosen_F], num_buckets)


def _handshake(group: Group, label: str, entries: list[_Entry]) -> tuple[np.ndarray, int]:
    """Returns every rank's backward passes, and the most bytes that any rank sends. Collective.

    A bag that ran no backward touches no row, so owners must know the passes. Ranks nearly always
    run the same ones, which a hash in the handshake shows. If not, they send them too.
    """
    passes_F = np.array([pending.passes for _, pending in entries])
    digest = int.from_bytes(hashlib.blake2b(passes_F.tobytes(), digest_size=7).digest())
    digests_W1 = torch.from_numpy(np.full((group.size, 1), digest))
    volume = sum(_bytes_to_send(group, *entry) for entry in entries)
    label = f"{label}, after {len(entries)} poolings"
    device = entries[0][0].device
    handshake = group.handshake(label, [0], digests_W1, Header(volume=volume), device=device)
    passes_WF = np.tile(passes_F, (group.size, 1))
    if (handshake.recv_counts_WT.numpy() != digest).any():
        ones = [1] * group.size
        passes_WF = group.all_to_all_single(
            torch.from_numpy(passes_WF), ones, ones
        ).received.numpy()
    return passes_WF, handshake.volume


def _bytes_to_send(group: Group, table: ShardedTable, pending: PendingBagGrad) -> int:
    owners, floats = table.placement.shard_ranks.holders, pending.num_floats
    return (len(owners) - (group.rank in owners)) * floats * table.spec.exchange.dtype.itemsize


def _send_of_one_type(
    group: Group, entries: list[_Entry], passes_WF: np.ndarray, num_buckets: int
) -> None:
    """Leaves out the parts that this rank owns itself, which backward has added."""
    for table, pending in entries:
        table.counters.add_bytes_sent(_bytes_to_send(group, table, pending))
    parts = PartList.of([table.placement.shard_ranks.holders for table, _ in entries])
    floats_F = np.array([pending.num_floats for _, pending in entries])
    floats_P = floats_F[parts.feature_P] * (parts.owner_P != group.rank)
    grads = [pending.pop() for _, pending in entries]
    sources_P = np.array([0 if grad is None else address(grad) for grad in grads])[parts.feature_P]

    owned = [pending.owned for _, pending in entries if pending.owned is not None]
    passes_WF = passes_WF[:, [pending.owned is not None for _, pending in entries]]
    floats_FW = np.array([each.grad_floats_W for each in owned], np.int64).reshape(-1, group.size)
    arriving_WF = floats_FW.T * (passes_WF > 0)
    arriving_WF[group.rank] = 0

    dtype, device = entries[0][0].spec.exchange.dtype, entries[0][0].device
    arrived = allocate(int(arriving_WF.sum()), torch.float32, device)
    grads_WF = address(arrived) + 4 * segment_starts(arriving_WF)
    for bucket in range(num_buckets):
        skipped_P, leaving_P = _share(floats_P, bucket, num_buckets)
        starts_P, send_counts = parts.lay_out(leaving_P, group.size)
        message = allocate(int(send_counts.sum()), torch.float32, device)
        to_P = address(message) + 4 * starts_P
        bags.copy_segments(device, to_P, sources_P + 4 * skipped_P, 4 * leaving_P)
        skipped_WF, sizes_WF = _share(arriving_WF, bucket, num_buckets)
        counts = send_counts.tolist(), sizes_WF.sum(1).tolist()
        received = group.all_to_all_single(message.to(dtype), *counts).received.float()
        sources_WF = address(received) + 4 * segment_starts(sizes_WF)
        bags.copy_segments(device, grads_WF + 4 * skipped_WF, sources_WF, 4 * sizes_WF)
    _accumulate(owned, passes_WF * (arriving_WF > 0), grads_WF, arrived)


def _share(sizes: np.ndarray, bucket: int, num_buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and size of a bucket's share of each part, which both ends can work out."""
    skipped = sizes * bucket // num_buckets
    return skipped, sizes * (bucket + 1) // num_buckets - skipped


def _accumulate(
    owned: list[OwnedFeature], passes_WF: np.ndarray, grads_WF: np.ndarray, arrived: Tensor
) -> None:
    """Adds the gradients lookup by lookup. Each further pass adds zeros, to count its uses."""
    columns_by_lookup: dict[Callable[[list[int], np.ndarray], None], list[int]] = {}
    for column, feature in enumerate(owned):
        columns_by_lookup.setdefault(feature.accumulate, []).append(column)
    for done in range(passes_WF.max(initial=0)):
        if done == 1:
            arrived.zero_()
        grads_FW = (grads_WF * (passes_WF > done)).T
        for accumulate, columns in columns_by_lookup.items():
            accumulate([owned[column].number for column in columns], grads_FW[columns])
