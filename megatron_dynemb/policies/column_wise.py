"""What column-wise tables need in a step: whole rows from their parts, and sums over a whole row.

Every part of such a table gets the same keys and use counts in the same order. So the parts have
the same slots and row numbers, and they admit and evict alike without communicating.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.config import RowWiseAdagrad
from megatron_dynemb.store import WorkingSet, allocate
from megatron_dynemb.table.groups import label_of
from megatron_dynemb.table.sharded_table import ShardedTable


def words_by_rank(table: ShardedTable) -> list[int]:
    """The 4-byte words in each rank's answer for one key."""
    shard_ranks, size = table.placement.shard_ranks, table.spec.storage.dtype.itemsize
    ranks = range(table.placement.shard_group.size)
    return [(len(shard_ranks.columns(rank, table.dim)) * size + 3) // 4 for rank in ranks]


def point_at_whole_rows(
    table: ShardedTable, working_set: WorkingSet, slots: Tensor, answers: list[Tensor]
) -> Callable[[], None]:
    """Gives the slots room for whole rows. Call the result once the parts' answers have arrived."""
    dtype, shard_ranks = table.spec.storage.dtype, table.placement.shard_ranks
    words = allocate((len(slots), working_set.row_words), torch.float32, table.device)
    working_set.keep_alive(words, len(slots))
    count_11 = torch.tensor([[len(slots)]], device="cpu")
    kernels.lookup.point_at_rows([working_set.view], count_11 * 0, count_11, slots, words)

    def assemble() -> None:
        for rank, width in enumerate(words_by_rank(table)):
            if (cut := shard_ranks.columns(rank, table.dim)) and len(slots):
                part = answers[rank].view(len(slots), width).view(dtype)[:, : len(cut)]
                words.view(dtype)[:, cut.start : cut.stop] = part

    return assemble


def mean_row_squares(table: ShardedTable, update: kernels.step.Update) -> Tensor | None:
    """For row-wise Adagrad, returns each slot's mean squared gradient over all columns.

    Collective over the shard group. Other tables need none, and send nothing.
    """
    if not table.is_column_wise or not isinstance(table.optimizer.rule, RowWiseAdagrad):
        return None
    owner_grads, placement = table.step.owner_grads, table.placement
    slots = owner_grads.touched_slots()
    grads = owner_grads.gradient_of(slots) * update.grad_scale
    if update.weight_decay:
        grads += update.weight_decay * table.shard.read(owner_grads.keys[slots])
    label = label_of("step", [table])
    parts = placement.shard_group.all_gather_v(grads.square().sum(1), label=label)
    means = allocate(len(owner_grads), torch.float32, table.device)
    if len(owner_grads):
        means[slots] = sum(parts[rank] for rank in placement.shard_ranks.holders) / table.dim
    return means
