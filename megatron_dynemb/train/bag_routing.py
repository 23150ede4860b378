"""Splits queries into a part for each owner of their ids, and carries the parts there."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_dynemb.comm.group import Group
from megatron_dynemb.train.query import Query

_COUNTED, _WEIGHTED, _SCORED, _MEAN, _PADDED = (1 << bit for bit in range(5))


class Split(NamedTuple):
    """A query's output is the sum of its parts' outputs, over the `divisor` if there is one."""

    owners: range
    parts: list[Query]  # one for each owner
    divisor: Tensor | None


def split_by_owner(queries: Sequence[Query]) -> list[Split]:
    """Splits each query that has several owners. If there is any, it waits for a GPU once."""
    all_ranks = [query.table.placement.shard_ranks for query in queries]
    scattered = [
        q for q, shard_ranks in zip(queries, all_ranks, strict=True) if shard_ranks.size > 1
    ]
    sorts = [_ByOwner(query) for query in scattered]
    totals = [sort.lengths_SB.sum(1) for sort in sorts]
    counts = iter(torch.cat(totals).tolist() if totals else ())
    splits = (sort.split([next(counts) for _ in sort.owners]) for sort in sorts)
    return [
        next(splits) if shard_ranks.size > 1 else Split(shard_ranks.holders, [query], None)
        for query, shard_ranks in zip(queries, all_ranks, strict=True)
    ]


class _ByOwner:
    """One query's ids, sorted by owner. No size depends on a value, so nothing waits for a GPU."""

    def __init__(self, query: Query) -> None:
        assert query.offsets is not None
        self._query, ids, bags = query, query.ids.view(-1), query.num_bags
        shard_ranks, ones = query.table.placement.shard_ranks, torch.ones_like(ids)
        self.owners = shard_ranks.holders
        ends = torch.cat([query.offsets, ids.new_full((1,), len(ids))])[1 : bags + 1]
        ending = ids.new_zeros(len(ids) + 1).scatter_add_(0, ends, torch.ones_like(ends))
        bag_of_id = ending.cumsum(0)[:-1]
        left_out = bag_of_id == bags
        if query.padding is not None:
            left_out |= ids == query.padding
        parts = shard_ranks._replace(first=0).owners(ids).masked_fill_(left_out, shard_ranks.size)
        counts = ids.new_zeros((shard_ranks.size + 1) * (bags + 1))
        counts.scatter_add_(0, parts * (bags + 1) + bag_of_id, ones)
        self.lengths_SB = counts.view(shard_ranks.size + 1, bags + 1)[:-1, :-1]
        self._order = _stable_order(parts, shard_ranks.size)

    def split(self, counts: list[int]) -> Split:
        """Takes how many ids each owner gets, which the host has read by now."""
        query, lengths_SB, order = self._query, self.lengths_SB, self._order[: sum(counts)]

        def pieces(field: Tensor | None) -> Sequence[Any]:
            if field is None:
                return [None] * len(counts)
            return field.detach().view(-1).index_select(0, order).split_with_sizes(counts)

        offsets_SB = (lengths_SB.cumsum(1) - lengths_SB).contiguous()
        fields = offsets_SB, pieces(query.ids), pieces(query.weights), pieces(query.scores)
        parts = [
            replace(query, pooling="sum", padding=None, offsets=o, ids=i, weights=w, scores=s)
            for o, i, w, s in zip(*fields, strict=True)
        ]
        sizes = lengths_SB.sum(0).clamp(min=1)[:, None] if query.pooling == "mean" else None
        return Split(self.owners, parts, sizes)


def _stable_order(values: Tensor, highest: int) -> Tensor:
    if values.is_cpu and highest < 2**15:  # numpy sorts 16 bits by counting; torch compares
        return torch.from_numpy(values.numpy().astype(np.int16).argsort(kind="stable"))
    return values.argsort(stable=True)


class Head(NamedTuple):
    """What a rank is told of another's query. One that owns none of it learns only `bags`."""

    bags: int
    offsets: int = 0
    ids: int = 0
    flags: int = 0
    padding: int = 0

    @property
    def sizes(self) -> list[int]:
        """Of the tensors that follow, in int64: the offsets, the ids, any weights, any scores."""
        more = bool(self.flags & _WEIGHTED) + bool(self.flags & _SCORED)
        return [self.offsets, self.ids] + [self.ids] * more


class Arrival(NamedTuple):
    """Of one query: every rank's number of bags and, on an owner, every rank's part."""

    num_bags: list[int]
    parts: list[Query]


def send(group: Group, queries: Sequence[Query], splits: Sequence[Split]) -> list[Arrival]:
    """Sends each part to its owner. Collective over the shard group.

    The heads go first, as a host message, so that reading them does not wait for a GPU.
    """
    me, ranks = group.rank, range(group.size)
    only_bags = [Head(query.num_bags) for query in queries]
    heads_WQ = [only_bags.copy() for _ in ranks]
    pieces_W: list[list[Tensor]] = [[] for _ in ranks]
    send_counts = [0] * group.size
    for q, (query, (owners, parts, _)) in enumerate(zip(queries, splits, strict=True)):
        words = len(Head._fields) * (group.size - 1)
        for owner, part in zip(owners, parts, strict=True):
            if owner != me:
                head = heads_WQ[owner][q] = _write(part, pieces_W[owner])
                send_counts[owner] += (size := sum(head.sizes))
                words += size
        query.table.counters.add_bytes_sent(8 * words)
    ones = [1] * group.size
    ours_WQ = torch.from_numpy(np.array(heads_WQ, np.int64))
    theirs_WQ = group.all_to_all_single(ours_WQ, ones, ones).received.tolist()

    mine = [q for q, (owners, _, _) in enumerate(splits) if me in owners]
    heads_W = [[] if r == me else [Head(*theirs_WQ[r][q]) for q in mine] for r in ranks]
    sizes_W = [[size for head in heads for size in head.sizes] for heads in heads_W]
    message = torch.cat([queries[0].ids.new_empty(0), *chain(*pieces_W)])
    received = group.all_to_all_single(message, send_counts, [*map(sum, sizes_W)]).received
    tensors = iter(received.split_with_sizes([*chain(*sizes_W)]))

    arrived = [Arrival([heads[q][0] for heads in theirs_WQ], []) for q in range(len(queries))]
    for rank, heads in enumerate(heads_W):
        for i, q in enumerate(mine):
            own = splits[q].parts[me - splits[q].owners.start]
            arrived[q].parts.append(own if rank == me else _read(own, heads[i], tensors))
    return arrived


def _write(part: Query, pieces: list[Tensor]) -> Head:
    assert part.offsets is not None
    pieces += part.offsets, part.ids.flatten()
    flags = _COUNTED * part.counted | _MEAN * (part.pooling == "mean")
    if part.weights is not None:
        pieces.append(part.weights.detach().flatten().view(torch.int32).long())
        flags |= _WEIGHTED
    if part.scores is not None:
        pieces.append(part.scores.flatten())
        flags |= _SCORED
    flags |= _PADDED * (part.padding is not None)
    return Head(part.num_bags, part.offsets.numel(), part.ids.numel(), flags, part.padding or 0)


def _read(like: Query, head: Head, tensors: Iterator[Tensor]) -> Query:
    offsets, ids, flags = next(tensors), next(tensors), head.flags
    return Query(
        table=like.table,
        ids=ids,
        pooling="mean" if flags & _MEAN else "sum",
        offsets=offsets,
        num_bags=head.bags,
        weights=next(tensors).int().view(torch.float32) if flags & _WEIGHTED else None,
        padding=head.padding if flags & _PADDED else None,
        counted=bool(flags & _COUNTED),
        scores=next(tensors) if flags & _SCORED else None,
        trains=like.trains,
        evaluating=like.evaluating,
        split_over_tp=True,  # the rank that asked drops a repeated gradient
    )
