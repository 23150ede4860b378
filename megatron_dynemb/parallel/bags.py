"""The messages that carry a query's bags to the owners of their ids, and how owners read them."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.parallel.query import Query


class Head(NamedTuple):
    """What one rank is told of one query. Those that own nothing learn only the number of bags."""

    bags: int
    words: int  # of int64, in the body: each bag's length, then ids, weights and scores
    counted: int
    weighted: int
    scored: int


class Bags:
    """One query's bags, cut by owner. No size depends on a value, so nothing waits for a GPU."""

    def __init__(self, query: Query, world: int) -> None:
        assert query.offsets is not None
        self._query, ids, bags = query, query.ids.view(-1), query.num_bags
        ends = torch.cat([query.offsets, ids.new_full((1,), len(ids))])[1 : bags + 1]
        bag_of_id = torch.searchsorted(ends, torch.arange(len(ids), device=ids.device), right=True)
        left_out = bag_of_id == bags
        if query.padding is not None:
            left_out |= ids == query.padding
        owners = query.table.placement.spread.owners(ids).masked_fill_(left_out, world)
        cells = owners * (bags + 1) + bag_of_id
        counts = ids.new_zeros((world + 1) * (bags + 1)).scatter_add_(
            0, cells, torch.ones_like(ids)
        )
        self.lengths_WB = counts.view(world + 1, bags + 1)[:world, :bags]
        self._order = owners.argsort(stable=True)

    def parts(self, counts: list[int]) -> list[tuple[Head, list[Tensor]]]:
        """The head and body for each rank, which gets `counts[rank]` ids."""
        query, order = self._query, self._order[: sum(counts)]
        planes = [query.ids.view(-1)[order]]
        if query.weights is not None:
            planes.append(query.weights.detach().view(-1)[order].view(torch.int32).long())
        if query.scores is not None:
            planes.append(query.scores.view(-1)[order])
        flags = query.counted, query.weights is not None, query.scores is not None
        parts = []
        for rank, pieces in enumerate(zip(*(plane.split(counts) for plane in planes), strict=True)):
            owns = rank in query.table.placement.spread.ranks
            body = [self.lengths_WB[rank], *pieces] if owns else []
            parts.append((Head(query.num_bags, sum(map(len, body)), *flags), body))
        return parts


class Reader:
    """Reads the bodies that one rank has sent back into queries."""

    def __init__(self, words: Tensor) -> None:
        self._words, self._at = words, 0

    def _take(self, count: int) -> Tensor:
        self._at += count
        return self._words[self._at - count : self._at]

    def query(self, like: Query, head: Head) -> Query:
        count = (head.words - head.bags) // (1 + head.weighted + head.scored)
        lengths, ids = self._take(head.bags), self._take(count)
        return replace(
            like,
            ids=ids,
            pooling="sum",
            offsets=lengths.cumsum(0) - lengths,
            num_bags=head.bags,
            weights=self._take(count).int().view(torch.float32) if head.weighted else None,
            padding=None,
            counted=bool(head.counted),
            scores=self._take(count) if head.scored else None,
            split_over_tp=True,  # the rank that asked drops a repeated gradient
        )
