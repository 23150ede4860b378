"""What column-wise tables need besides: putting rows together, and sharing what a row has once.

Every part of such a table gets the same keys and use counts in the same order. So the parts have
the same slots and row numbers, and admit and evict alike without a word between them.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.config import RowWiseAdagrad
from megatron_dynemb.parallel.groups import describe
from megatron_dynemb.parallel.saved_table import Records
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.parallel.working_set import WorkingSet
from megatron_dynemb.store import allocate


def words_by_rank(table: ShardedTable) -> list[int]:
    """The 4-byte words in each rank's answer for one key."""
    spread, size = table.placement.spread, table.spec.storage.dtype.itemsize
    ranks = range(table.placement.channel.size)
    return [(len(spread.columns(rank, table.dim)) * size + 3) // 4 for rank in ranks]


def point_at_whole_rows(
    table: ShardedTable, working_set: WorkingSet, slots: Tensor, answers: list[Tensor]
) -> Callable[[], None]:
    """Gives the slots room for whole rows. Call the result once the parts' answers have arrived."""
    dtype, spread = table.spec.storage.dtype, table.placement.spread
    words = allocate((len(slots), working_set.row_words), torch.float32, table.device)
    working_set.buffers.append(words)
    count_11 = torch.tensor([[len(slots)]], device="cpu")
    kernels.exchange.point([working_set.view], count_11 * 0, count_11, slots, words)

    def assemble() -> None:
        for rank, width in enumerate(words_by_rank(table)):
            if (cut := spread.columns(rank, table.dim)) and len(slots):
                part = answers[rank].view(len(slots), width).view(dtype)[:, : len(cut)]
                words.view(dtype)[:, cut.start : cut.stop] = part

    return assemble


def share_row_squares(table: ShardedTable, update: kernels.step.Update) -> Tensor | None:
    """For row-wise Adagrad, each slot's mean squared gradient over all columns. Collective."""
    if not table.placement.spread.by_columns or not isinstance(table.rule, RowWiseAdagrad):
        return None
    sums = table.sums
    slots = sums.array("uses").nonzero()[:, 0]
    grads = sums.gradient_of(slots) * update.grad_scale
    if update.weight_decay:
        grads += update.weight_decay * table.shard.read(sums.keys[slots])
    parts = table.placement.channel.gather(describe("step", [table]), grads.square().sum(1))
    means = allocate(len(sums), torch.float32, table.device)
    if len(sums):
        means[slots] = sum(parts[rank] for rank in table.placement.spread.ranks) / table.dim
    return means


def _is_cut(table: ShardedTable, section: str, plane: str) -> bool:
    per_column = plane == "weights" or (
        plane == "state" and not isinstance(table.rule, RowWiseAdagrad)
    )
    return section != "candidates" and per_column


def cut(table: ShardedTable, section: str, records: Mapping[str, Tensor], rank: int) -> Records:
    """A rank's columns of whole records. Adam's state is two rows, and both are cut."""
    kept = table.placement.spread.columns(rank, table.dim)
    return {
        name: plane.unflatten(1, (-1, table.dim))[:, :, kept.start : kept.stop].flatten(1)
        if _is_cut(table, section, name)
        else plane
        for name, plane in records.items()
    }


def scatter(table: ShardedTable, what: str, section: str, records: Records) -> Records:
    """Each part gets its columns of all ranks' records, lowest rank first. Collective."""
    channel, holders = table.placement.channel, table.placement.spread.ranks
    none = {name: plane[:0] for name, plane in records.items()}
    outgoing = [
        cut(table, section, records if r in holders else none, r) for r in range(channel.size)
    ]
    shapes = cut(table, section, none, channel.rank)
    return {
        name: torch.cat(parts)
        for name, parts in _swap(table, what, outgoing, [shapes] * channel.size).items()
    }


def collect(table: ShardedTable, what: str, section: str, outgoing: list[Records]) -> Records:
    """Each part passes its columns of the records for each rank, which gets them whole."""
    channel, spread = table.placement.channel, table.placement.spread
    none = whole_planes(table, section, outgoing[0])
    shapes = [cut(table, section, none, rank) for rank in range(channel.size)]
    whole = {}
    for name, parts in _swap(table, what, outgoing, shapes).items():
        whole[name] = parts[spread.first]
        if _is_cut(table, section, name):
            rows = none[name].shape[1] // table.dim
            pieces = [parts[rank].unflatten(1, (rows, -1)) for rank in spread.ranks]
            whole[name] = torch.cat(pieces, 2).flatten(1)
    return whole


def whole_planes(table: ShardedTable, section: str, records: Records) -> Records:
    """No records, in the planes that these have when they are whole."""
    local = table.shard.weights.width
    return {
        name: plane.new_empty(0, plane.shape[1] // local * table.dim)
        if _is_cut(table, section, name)
        else plane[:0]
        for name, plane in records.items()
    }


def _swap(
    table: ShardedTable, what: str, outgoing: list[Records], shapes: list[Records]
) -> dict[str, list[Tensor]]:
    """Sends outgoing[r] to rank r, and gets from it records with the planes of shapes[r]."""
    channel = table.placement.channel
    sent_W1 = torch.tensor([[len(records["keys"])] for records in outgoing], device="cpu")
    counts = channel.agree(what, [table.placement.column], sent_W1).counts_WT[:, 0].tolist()
    received = {}
    for name in sorted(outgoing[0]):
        sizes = [(n, *planes[name].shape[1:]) for n, planes in zip(counts, shapes, strict=True)]
        expected = [torch.Size(size).numel() for size in sizes]
        pieces = [records[name].reshape(-1) for records in outgoing]
        message = channel.all_to_all(torch.cat(pieces), [*map(len, pieces)], expected).received
        received[name] = [p.view(s) for p, s in zip(message.split(expected), sizes, strict=True)]
    return received
