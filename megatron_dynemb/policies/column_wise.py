"""What column-wise tables need in a step: whole rows from their parts, and sums over a whole row.

Every part of such a table gets the same keys and use counts in the same order. So the parts have
the same slots and row numbers, and they admit and evict alike without communicating.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.comm.group import Group
from megatron_dynemb.config import RowWiseAdagrad
from megatron_dynemb.errors import TableError
from megatron_dynemb.store import WorkingSet, allocate
from megatron_dynemb.table.groups import by_group, label_of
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


def sums_squares(table: ShardedTable) -> bool:
    """Whether the table's update needs a sum over all parts, as row-wise Adagrad does."""
    return table.is_column_wise and isinstance(table.optimizer.rule, RowWiseAdagrad)


def slots_by_rank(group: Group, tables: Sequence[ShardedTable]) -> np.ndarray:
    """For each table and rank, how many squares this rank sends there, and gets from there."""
    slots_TW = np.zeros((len(tables), group.size), np.int64)
    for slots_W, table in zip(slots_TW, tables, strict=True):
        if sums_squares(table):
            parts = table.placement.shard_ranks.holders
            slots_W[parts.start : parts.stop] = len(table.step.owner_grads)
    return slots_TW


def check_same_slots(tables: Sequence[ShardedTable], mine_W: Tensor, theirs_W: Tensor) -> None:
    """The squares travel without a handshake of their own, so their sizes must agree."""
    if not mine_W.equal(theirs_W):
        raise TableError(
            f"{label_of('the step', filter(sums_squares, tables))}: the ranks that hold its "
            "columns have gradients for different keys; call zero_grad() on all ranks, and run "
            "the step again"
        )


def mean_row_squares(
    tables: Sequence[ShardedTable], updates: Sequence[kernels.step.Update]
) -> dict[ShardedTable, Tensor]:
    """For the tables that need it, returns each slot's mean squared gradient over all columns.

    Collective over their shard groups, with one all-to-all in each.
    """
    update_of = {t: update for t, update in zip(tables, updates, strict=True) if sums_squares(t)}
    means: dict[ShardedTable, Tensor] = {}
    for group, members in by_group(update_of):
        sets, slots_TW = [t.step.owner_grads.view for t in members], slots_by_rank(group, members)
        ends_TW = slots_TW.T.cumsum().reshape(group.size, -1).T
        starts_TW = torch.from_numpy(np.where(slots_TW, ends_TW - slots_TW, -1).copy(order="C"))
        counts = slots_TW.sum(0).tolist()
        message = allocate(sum(counts), torch.float32, members[0].device)
        kernels.step.pack_row_squares(sets, [update_of[t] for t in members], starts_TW, message)
        received = group.all_to_all_single(message, counts, counts).received
        dims = [table.dim for table in members]
        by_set = kernels.step.mean_row_squares(sets, dims, starts_TW, received)
        means.update(zip(members, by_set, strict=True))
    return means
