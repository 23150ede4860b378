"""Admission: a key gets a row once it has been used often enough. Its owner does the counting."""

import torch
from torch import Tensor

from megatron_dynemb.store import Shard
from megatron_dynemb.table.sharded_table import ShardedTable


def admit(table: ShardedTable) -> None:
    """Counts the uses of keys that are not stored, and keeps those with too few from the update."""
    if table.spec.admission is None or table.admission_counts is None:
        return
    counters, grads = table.admission_counts, table.step.owner_grads
    slots = grads.counted_slots()
    slots = slots[grads.array("rows")[slots] < 0]
    keys, uses = grads.keys[slots], grads.array("uses")
    counts = uses[slots] - 1 + counts_of(counters, keys)
    admitted = counts >= table.spec.admission.count
    uses[slots] = 1 + counts * admitted  # earlier uses count towards an LFU score too
    counters.erase(keys[admitted])
    refused = keys[~admitted]
    times = torch.full_like(refused, table.clock.steps)
    counters.put({"keys": refused, "weights": counts[~admitted], "scores": times})
    table.key_counters.add(refusals=len(refused))


def counts_of(counters: Shard, keys_N: Tensor) -> Tensor:
    """How often each key has been used in earlier steps without being admitted."""
    rows_N, counts_N = counters.find(keys_N), torch.zeros_like(keys_N)
    counts_N[rows_N >= 0] = counters.weights.take(rows_N[rows_N >= 0])[:, 0].long()
    return counts_N
