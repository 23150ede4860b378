"""Admission, scoring and eviction. Each decides from the whole table, never from one shard, so the
same keys survive at any world size.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.config import LFU, TTL
from megatron_dynemb.errors import table_error
from megatron_dynemb.parallel.channel import Channel
from megatron_dynemb.parallel.groups import by_channel, describe
from megatron_dynemb.parallel.placement import ALONE
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.store import Shard, memory

NO_SCORE = -(2**63)
_HIGHEST = 2**63 - 1


def reserve_capacity(table: ShardedTable) -> None:
    """Allocates and touches this rank's share of a full table. Sends nothing."""
    spec, spread = table.spec, table.placement.spread
    if table.placement.channel.rank not in spread.ranks:
        return
    world = 1 if spread.by_columns else spread.size
    limits = [(table.shard, spec.capacity)]
    if spec.admission is not None and table.candidates is not None:
        limits.append((table.candidates, spec.admission.counters))
    for shard, limit in limits:
        # Shards differ by chance, and a step inserts before it evicts.
        share = (limit or 0) / world
        rows = max(math.ceil(share * 17 / 16 + 6 * math.sqrt(share)), len(shard))
        needed = shard.bytes_for(rows - len(shard))
        if shard.device is not kernels.HOST:
            far = max(rows - max(shard.weights.near_rows, len(shard)), 0) * shard.tier_bytes
            _check_room(table, shard.device, needed - far, needed - far)
            _check_room(table, kernels.HOST, far, far)
            shard.reserve(rows - len(shard))
            continue
        _check_room(table, kernels.HOST, needed, needed)
        shard.reserve(rows - len(shard))
        # Linux grants memory that it does not have, and kills the process that touches it.
        for pages in shard.planes.values():
            for page in pages.views(len(shard), rows):
                _check_room(table, kernels.HOST, page.nbytes, needed)
                page.zero_()


def _check_room(table: ShardedTable, device: torch.device, now: int, total: int) -> None:
    available = memory.available_bytes(device)
    if available is not None and now > available:
        remedy = "use more hosts" if device is kernels.HOST else "set Storage.device_bytes"
        raise table_error(
            table.name,
            f"reserving its capacity takes {total / 2**30:,.1f} GiB of this rank's {device.type} "
            f"memory, and only {available / 2**30:,.1f} GiB are free; "
            f"lower the capacity or {remedy}",
        )


def advance_clocks(tables: Sequence[ShardedTable]) -> None:
    """Counts the step, and takes in the highest score supplied anywhere. Collective."""
    for table in tables:
        table.clock.steps += not table.frozen  # or its keys would expire while they are in use
    for channel, group in by_channel(table for table in tables if table.spec.takes_scores):
        supplied = [table.sums.array("scores")[table.sums.counted_slots()] for table in group]
        mine = torch.tensor(
            [[int(s.max()) if len(s) else NO_SCORE for s in supplied]], device="cpu"
        )
        latest = torch.cat(channel.gather(describe("step", group), mine)).amax(0).tolist()
        for table, score in zip(group, latest, strict=True):
            if score != NO_SCORE:
                known = table.clock.latest_score
                table.clock.latest_score = score if known is None else max(known, score)


def scores_of(shard: Shard, rows_N: Tensor) -> Tensor:
    """`NO_SCORE` where the row is -1, or the shard keeps no scores."""
    scores_N = torch.full_like(rows_N, NO_SCORE)
    if "scores" in shard.planes:
        scores_N[rows_N >= 0] = shard.planes["scores"].take(rows_N[rows_N >= 0])[:, 0]
    return scores_N


def counts_of(candidates: Shard, keys_N: Tensor) -> Tensor:
    rows_N, counts_N = candidates.find(keys_N), torch.zeros_like(keys_N)
    counts_N[rows_N >= 0] = candidates.weights.take(rows_N[rows_N >= 0])[:, 0].long()
    return counts_N


def admit(table: ShardedTable) -> None:
    """Counts the uses of keys that are not stored, and keeps those with too few from the update."""
    if table.spec.admission is None or table.candidates is None:
        return
    candidates, sums = table.candidates, table.sums
    slots = sums.counted_slots()
    slots = slots[sums.array("rows")[slots] < 0]
    keys, uses = sums.keys[slots], sums.array("uses")
    counts = uses[slots] - 1 + counts_of(candidates, keys)
    admitted = counts >= table.spec.admission.count
    uses[slots] = 1 + counts * admitted  # earlier uses count towards an LFU score too
    candidates.erase(keys[admitted])
    refused = keys[~admitted]
    times = torch.full_like(refused, table.clock.steps)
    candidates.put({"keys": refused, "weights": counts[~admitted], "scores": times})
    table.key_counters.refusals += len(refused)


def rescore(table: ShardedTable, first_new_row: int) -> None:
    """Scores the rows that the update has just reached through a counted use."""
    if table.spec.eviction is None or (table.drift and isinstance(table.spec.eviction, LFU)):
        return  # replicas that average add up their uses when they sync
    sums, shard = table.sums, table.shard
    slots = sums.counted_slots()
    rows = sums.array("rows")[slots]
    old = shard.planes["scores"].take(rows)[:, 0]
    if isinstance(table.spec.eviction, LFU):
        scores = old + sums.array("uses")[slots] - 1
    else:
        supplied = sums.array("scores")[slots]
        scores = supplied.where(supplied != NO_SCORE, table.clock.now)
        scores = scores.where(rows >= first_new_row, scores.maximum(old))
    shard.set_scores(rows, scores)


def enforce(tables: Sequence[ShardedTable]) -> None:
    """Evicts expired keys, then the lowest `(score, key)` down to the capacity. Collective.

    It moves rows, so the working sets must have ended.
    """
    bounded = [t for t in tables if t.spec.eviction is not None or t.spec.admission is not None]
    # Each part of a column-wise table has all its keys, and decides alone.
    alone = [table for table in bounded if table.placement.spread.by_columns]
    for channel, group in [*by_channel(set(bounded) - set(alone)), (ALONE, alone)]:
        what = describe("eviction", group)
        limits: list[tuple[ShardedTable, Shard, int]] = []
        for table in group:
            spec = table.spec
            if isinstance(spec.eviction, TTL):
                table.key_counters.evictions += _expire(
                    table.shard, table.clock.now - int(spec.eviction.age)
                )
            if spec.capacity is not None:
                limits.append((table, table.shard, spec.capacity))
            if spec.admission is not None and table.candidates is not None:
                limits.append((table, table.candidates, spec.admission.counters))
        if not limits:
            continue
        sizes = channel.sum(what, [len(shard) for _, shard, _ in limits], torch.int64)
        for (table, shard, limit), size in zip(limits, sizes, strict=True):
            evicted = 0
            if size > limit:
                owners = min(table.placement.spread.size, channel.size)
                evicted = _evict_lowest(channel, what, shard, size - limit, owners)
            if shard is table.shard:
                table.key_counters.evictions += evicted
            else:
                table.key_counters.forgotten_counts += evicted


def _expire(shard: Shard, highest_score: int) -> int:
    before = len(shard)
    while highest_score > NO_SCORE:
        expired = kernels.shard.pop_lowest(shard.view, min(len(shard), 1 << 16), highest_score)
        if not len(expired):
            break
        shard.erase(expired[:, 1])
    return before - len(shard)


def _evict_lowest(channel: Channel, what: str, shard: Shard, excess: int, owners: int) -> int:
    """Erases this rank's part of the table's `excess` lowest rows, and returns its size."""
    # The hash spreads the lowest rows evenly, so a little over a share is nearly always enough.
    offer = min(excess, excess * 5 // (4 * owners) + 32)
    mine = kernels.shard.pop_lowest(shard.view, offer, _HIGHEST)
    count = len(mine)
    while channel.size > 1:
        offers = channel.gather(what, mine)
        taken = _taken_from_each(offers, excess)
        # A rank that has given all that it offered may have more rows that are low enough.
        if offer >= excess or offer not in taken:
            count = taken[channel.rank]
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
