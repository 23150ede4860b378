"""Pooling on the owner: ids go out, and each owner returns its part of every bag's sum.

A bag then costs one row from each owner, however long it is.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_dynemb.parallel import uneven
from megatron_dynemb.parallel.channel import Channel, Header
from megatron_dynemb.parallel.lookup import (
    Lookup,
    Query,
    bounded_tables,
    check_epochs,
    check_offsets,
    free_working_sets,
)
from megatron_dynemb.parallel.placement import ALONE
from megatron_dynemb.parallel.recordings import Recording
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.store import allocate

IDS_PER_OWNER = 8
"""By default, a table pools on its owners when bags average this many ids for each (or for two)."""


def can_pool(query: Query) -> bool:
    """A maximum, and the gradient of weights, need the rows themselves."""
    return (
        query.pooling in ("sum", "mean")
        and query.table.spec.exchange.pooling != "rows"
        and not query.table.placement.spread.by_columns
        and not query.needs_rows
    )


def wanted_tables(queries: Sequence[Query]) -> list[ShardedTable]:
    """The tables that this rank would pool on their owners."""
    totals: dict[ShardedTable, tuple[int, int]] = {}
    for query in filter(can_pool, queries):
        ids, bags = totals.get(query.table, (0, 0))
        totals[query.table] = ids + query.ids.numel(), bags + query.num_bags
    return [
        table
        for table, (ids, bags) in totals.items()
        if table.spec.exchange.pooling == "owner"
        or ids >= IDS_PER_OWNER * max(table.placement.spread.size, 2) * max(bags, 1)
    ]


def vote(channel: Channel, what: str, queries: Sequence[Query]) -> list[bool]:
    """Which queries pool on the owner: those whose table any rank wants to. Collective."""
    columns = [table.placement.column for table in wanted_tables(queries)]
    ones_WT = allocate((channel.size, len(columns)), torch.int64).fill_(1)
    votes = channel.agree(what, columns, ones_WT, all_columns=True).counts_WT.sum(0).tolist()
    return [can_pool(query) and votes[query.table.placement.column] > 0 for query in queries]


class _Bags:
    """One query's bags, cut by owner."""

    def __init__(self, query: Query, world: int) -> None:
        assert query.offsets is not None
        self.query, bags = query, query.num_bags
        ends = query.offsets.new_full((1,), query.ids.numel() if bags else 0)
        bag_of_id = torch.repeat_interleave(torch.cat([query.offsets, ends])[: bags + 1].diff())
        ids = query.ids.view(-1)[: len(bag_of_id)]
        kept = torch.arange(len(ids), device="cpu")
        if query.padding is not None:
            kept = kept[ids != query.padding]
        owners = query.table.placement.spread.owners(ids[kept])
        cells = owners * bags + bag_of_id[kept]
        self.lengths_WB = cells.bincount(minlength=world * bags).view(world, bags)
        self._positions = kept[owners.argsort(stable=True)].split(self.lengths_WB.sum(1).tolist())

    def words_for(self, rank: int) -> list[Tensor]:
        """The message to a rank, as int64. Those that own nothing learn only the number of bags."""
        query, positions = self.query, self._positions[rank]
        extras = query.weights, query.scores
        head = [query.num_bags, len(positions), query.counted, *(t is not None for t in extras)]
        words = [positions.new_tensor(head)]
        if rank in query.table.placement.spread.ranks:
            words += [self.lengths_WB[rank], query.ids.view(-1)[positions]]
            if query.weights is not None:
                words.append(query.weights.detach().view(-1)[positions].view(torch.int32).long())
            if query.scores is not None:
                words.append(query.scores.view(-1)[positions])
        return words


class _Reader:
    """Reads one rank's message back into queries."""

    def __init__(self, words: Tensor) -> None:
        self._words, self._at = words, 0

    def _take(self, count: int) -> Tensor:
        self._at += count
        return self._words[self._at - count : self._at]

    def query(self, like: Query, is_owner: bool) -> Query:
        bags, count, counted, weighted, scored = self._take(5).tolist()
        if not is_owner:
            return like._replace(num_bags=bags)
        lengths, ids = self._take(bags), self._take(count)
        return like._replace(
            ids=ids,
            pooling="sum",
            offsets=lengths.cumsum(0) - lengths,
            num_bags=bags,
            weights=self._take(count).int().view(torch.float32) if weighted else None,
            padding=None,
            counted=bool(counted),
            scores=self._take(count) if scored else None,
            split_over_tp=True,  # the rank that asked drops a repeated gradient
        )


class PooledLookup:
    """Has the methods of a `Lookup`. Making one and `pool` are collective over the shard group."""

    def __init__(self, channel: Channel, what: str, queries: Sequence[Query]) -> None:
        self._channel, self._queries, ranks = channel, queries, range(channel.size)
        what = f"{what}, pooling {[query.feature for query in queries]} on their owners"
        with channel.sharing_errors(what):
            check_offsets(queries)
            cut = [_Bags(query, channel.size) for query in queries]
            words = [[bags.words_for(rank) for bags in cut] for rank in ranks]
        sent = [sum(len(tensor) for part in message for tensor in part) for message in words]
        bounded = bounded_tables(queries)
        header = Header(full=any(table.is_full for table in bounded))
        agreed = channel.agree(what, [0], torch.tensor(sent, device="cpu")[:, None], header)
        if agreed.full:
            free_working_sets(bounded)
        expected = agreed.counts_WT[:, 0].tolist()
        message = torch.cat([tensor for message in words for part in message for tensor in part])
        readers = [
            *map(_Reader, channel.all_to_all(message, sent, expected).received.split(expected))
        ]

        self._recordings: list[Recording] = []
        self._divisors: list[Tensor | None] = []
        for i, (query, bags) in enumerate(zip(queries, cut, strict=True)):
            table, owners = query.table, query.table.placement.spread.ranks
            asked = [reader.query(query, channel.rank in owners) for reader in readers]
            layout = uneven.Layout([each.num_bags for each in asked], owners)
            local = None
            if channel.rank in owners:
                # A set of its own if it trains nothing: the next query may take the scratch set.
                local = Lookup(ALONE, what, asked, keep_rows=not query.trains, may_free=False)
            self._recordings.append(Recording(layout, local))
            sizes = bags.lengths_WB.sum(0).clamp(min=1)[:, None]
            self._divisors.append(sizes if query.pooling == "mean" else None)
            others = [rank for rank in ranks if rank != channel.rank]
            table.counters.bytes_sent += sum(t.nbytes for r in others for t in words[r][i])
            if query.trains:
                table.recordings.append(self._recordings[-1])
                table.finalized = False
        self._epochs = {query.table: query.table.epoch for query in queries}

    def pool(self, outputs: Sequence[Tensor]) -> None:
        parts = []
        for query, (layout, local) in zip(self._queries, self._parts(), strict=True):
            rows = 0 if local is None else sum(layout.rows)
            parts.append(allocate((rows, query.table.dim), torch.float32))
            if local is not None:
                local.pool(parts[-1].split(list(layout.rows)))
                remote = rows - layout.rows[self._channel.rank]
                query.table.counters.bytes_sent += 4 * query.table.dim * remote
        sums = uneven.reduce_scatter(self._channel, parts, [layout for layout, _ in self._parts()])
        for output, total, divisor in zip(outputs, sums, self._divisors, strict=True):
            output.copy_(total if divisor is None else total / divisor)

    def _parts(self) -> list[tuple[uneven.Layout, Lookup | None]]:
        return [(recording.layout, recording.lookup) for recording in self._recordings]

    def check_open(self) -> None:
        check_epochs(self._epochs)

    def accumulate(self, grads: Sequence[Tensor | None]) -> list[ShardedTable]:
        """Only records the bags' gradients, sending nothing. Returns their tables."""
        tables = {}
        for i, (query, grad) in enumerate(zip(self._queries, grads, strict=True)):
            if grad is not None and query.trains:
                table = tables[query.table] = query.table
                table.reopen()
                table.has_gradient = True
                if query.adds_gradient:
                    divisor = self._divisors[i]
                    self._recordings[i].add(grad.clone() if divisor is None else grad / divisor)
        return list(tables)
