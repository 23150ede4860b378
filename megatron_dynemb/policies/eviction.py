"""Eviction: scores the rows that a step has used, and erases the lowest ones of a full table.

It decides from the whole table, never from one shard, so the same keys survive in any layout.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.comm.group import ALONE, Group
from megatron_dynemb.config import LFU, TTL
from megatron_dynemb.store import NO_SCORE, Shard
from megatron_dynemb.table.groups import by_group, label_of
from megatron_dynemb.table.sharded_table import ShardedTable

_HIGHEST = 2**63 - 1


def advance_clocks(tables: Sequence[ShardedTable]) -> None:
    """Counts the step, and takes in the highest score supplied. Collective over shard groups."""
    for table in tables:
        if not table.frozen:  # or its keys would expire while they are in use
            table.clock.tick()
    for group, members in by_group(table for table in tables if table.spec.takes_scores):
        mine_1T = torch.tensor([[*map(_highest_supplied_score, members)]], device="cpu")
        highest_T = torch.cat(group.all_gather_v(mine_1T, label=label_of("step", members))).amax(0)
        for table, score in zip(members, highest_T.tolist(), strict=True):
            if score != NO_SCORE:
                table.clock.note_score(score)


def _highest_supplied_score(table: ShardedTable) -> int:
    grads = table.step.owner_grads
    supplied = grads.array("scores")[grads.counted_slots()]
    return int(supplied.max()) if len(supplied) else NO_SCORE


def rescore(table: ShardedTable, first_new_row: int) -> None:
    """Scores the rows that the update has just reached through a counted use."""
    policy = table.spec.eviction
    if policy is None or (table.replica.is_dirty and isinstance(policy, LFU)):
        return  # replicas that average add up their uses when they sync
    grads, shard = table.step.owner_grads, table.shard
    slots = grads.counted_slots()
    rows = grads.array("rows")[slots]
    old = shard.fields["scores"].take(rows)[:, 0]
    if isinstance(policy, LFU):
        scores = old + grads.array("uses")[slots] - 1
    else:
        supplied = grads.array("scores")[slots]
        scores = supplied.where(supplied != NO_SCORE, table.clock.now)
        scores = scores.where(rows >= first_new_row, scores.maximum(old))
    shard.set_scores(rows, scores)


def evict(tables: Sequence[ShardedTable]) -> None:
    """Erases expired keys, then the lowest `(score, key)` down to the capacity.

    Collective over the shard groups. It moves rows, so the tables' steps must have ended.
    """
    limited = [t for t in tables if t.spec.eviction is not None or t.spec.admission is not None]
    # Each part of a column-wise table has all its keys, and decides alone.
    alone = [table for table in limited if table.is_column_wise]
    for group, members in [*by_group(set(limited) - set(alone)), (ALONE, alone)]:
        for table in members:
            if isinstance(table.spec.eviction, TTL):
                _expire(table, table.clock.now - int(table.spec.eviction.age))
        _shrink_to_capacity(group, members)


def _expire(table: ShardedTable, highest_score: int) -> None:
    shard, before = table.shard, len(table.shard)
    while highest_score > NO_SCORE:
        expired = kernels.shard.pop_lowest(shard.view, min(len(shard), 1 << 16), highest_score)
        if not len(expired):
            break
        shard.erase(expired[:, 1])
    table.key_counters.add(evictions=before - len(shard))


def _shrink_to_capacity(group: Group, tables: list[ShardedTable]) -> None:
    """Does so for the rows and for the admission counts."""
    limits: list[tuple[ShardedTable, Shard, int]] = []
    for table in tables:
        if table.spec.capacity is not None:
            limits.append((table, table.shard, table.spec.capacity))
        if table.spec.admission is not None and table.admission_counts is not None:
            limits.append((table, table.admission_counts, table.spec.admission.counters))
    if not limits:
        return
    label = label_of("eviction", tables)
    sizes = group.all_reduce([len(shard) for _, shard, _ in limits], torch.int64, label=label)
    for (table, shard, limit), size in zip(limits, sizes, strict=True):
        if size > limit:
            owners = min(table.placement.shard_ranks.size, group.size)
            erased = _erase_lowest(group, label, shard, size - limit, owners)
            if shard is table.shard:
                table.key_counters.add(evictions=erased)
            else:
                table.key_counters.add(forgotten_counts=erased)


def _erase_lowest(group: Group, label: str, shard: Shard, excess: int, owners: int) -> int:
    """Erases this rank's part of the table's `excess` lowest rows, and returns its size."""
    # The hash spreads the lowest rows evenly, so a little over a share is nearly always enough.
    offer = min(excess, excess * 5 // (4 * owners) + 32)
    mine = kernels.shard.pop_lowest(shard.view, offer, _HIGHEST)
    count = len(mine)
    while group.size > 1:
        offers = group.all_gather_v(mine, label=label)
        taken = _taken_from_each(offers, excess)
        # A rank that has given all that it offered may have more rows that are low enough.
        if offer >= excess or offer not in taken:
            count = taken[group.rank]
            break
        mine = torch.cat([mine, kernels.shard.pop_lowest(shard.view, offer, _HIGHEST)])
        offer *= 2
    shard.erase(mine[:count, 1])
    kernels.shard.put_back(shard.view, mine[count:])
    return count


def _taken_from_each(offers: list[Tensor], excess: int) -> list[int]:
    """How many of the lowest `excess` (score, key) pairs each rank has offered."""
    pairs = torch.cat(offers)
    sizes = pairs.new_tensor([len(offer) for offer in offers])
    by_key = pairs[:, 1].argsort()
    lowest = by_key[pairs[by_key, 0].argsort(stable=True)[:excess]]
    return torch.repeat_interleave(sizes)[lowest].bincount(minlength=len(offers)).tolist()
