"""Pooling on the owner: ids go out, and each owner returns its part of every bag's sum.

A bag then costs one row from each owner, however long it is.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_dynemb.kernels import HOST
from megatron_dynemb.parallel import uneven
from megatron_dynemb.parallel.bags import Bags, Head, Reader
from megatron_dynemb.parallel.channel import Channel, Header, on_device
from megatron_dynemb.parallel.lookup import Lookup, bounded_tables, check_epochs, free_working_sets
from megatron_dynemb.parallel.placement import ALONE
from megatron_dynemb.parallel.query import Query
from megatron_dynemb.parallel.recordings import Recording
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.parallel.slots import check_offsets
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
    if not any(
        q.ids.numel() >= 2 * IDS_PER_OWNER * q.num_bags or q.table.spec.exchange.pooling == "owner"
        for q in queries
    ):
        return []  # the usual answer, which every lookup waits for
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
    ones_WT = allocate((channel.size, len(columns)), torch.int64, HOST).fill_(1)
    votes = channel.agree(what, columns, ones_WT, all_columns=True).counts_WT.sum(0).tolist()
    return [can_pool(query) and votes[query.table.placement.column] > 0 for query in queries]


class PooledLookup:
    """Has the methods of a `Lookup`. Making one and `pool` are collective over the shard group."""

    def __init__(self, channel: Channel, what: str, queries: Sequence[Query]) -> None:
        self._channel, self._queries, self.device = channel, queries, queries[0].table.device
        what = f"{what}, pooling {[query.feature for query in queries]} on their owners"
        with channel.sharing_errors(what):
            check_offsets(queries)
            cut = [Bags(query, channel.size) for query in queries]
            counts_QW = torch.stack([bags.lengths_WB.sum(1) for bags in cut]).tolist()
            parts_QW = [bags.parts(counts) for bags, counts in zip(cut, counts_QW, strict=True)]
        bounded = bounded_tables(dict.fromkeys(q.table for q in queries if q.trains))
        header = Header(full=any(table.is_full for table in bounded))
        if channel.agree(on_device(what, self.device), header=header).full:
            free_working_sets(bounded)
        heads_QW, readers = self._exchange(parts_QW)

        owned: list[Query] = []
        self._recordings: list[Recording] = []
        self._divisors: list[Tensor | None] = []
        for query, bags, heads in zip(queries, cut, heads_QW, strict=True):
            owners = query.table.placement.spread.ranks
            layout = uneven.Layout([head.bags for head in heads], owners)
            self._recordings.append(Recording(layout, None, len(owned)))
            if channel.rank in owners:
                owned += [reader.query(query, h) for reader, h in zip(readers, heads, strict=True)]
            sizes = bags.lengths_WB.sum(0).clamp(min=1)[:, None]
            self._divisors.append(sizes if query.pooling == "mean" else None)
        self._local = Lookup(ALONE, what, owned, may_free=False) if owned else None
        for query, recording in zip(queries, self._recordings, strict=True):
            if channel.rank in recording.layout.members:
                recording.lookup = self._local
            if query.trains:
                query.table.recordings.append(recording)
                query.table.finalized = False
        self.tables = [query.table for query in queries]
        self._epochs = [table.epoch for table in self.tables]

    def _exchange(
        self, parts_QW: list[list[tuple[Head, list[Tensor]]]]
    ) -> tuple[list[list[Head]], list[Reader]]:
        """Heads go apart, on the host, so that reading them does not wait for a GPU."""
        channel, ones = self._channel, [1] * self._channel.size
        parts_WQ = list(zip(*parts_QW, strict=True))
        mine = torch.tensor([[head for head, _ in parts] for parts in parts_WQ], device="cpu")
        theirs = channel.all_to_all(mine, ones, ones).received.tolist()
        heads_WQ = [[Head(*fields) for fields in heads] for heads in theirs]
        sent = [sum(head.words for head, _ in parts) for parts in parts_WQ]
        expected = [sum(head.words for head in heads) for heads in heads_WQ]
        pieces = [piece for parts in parts_WQ for _, body in parts for piece in body]
        received = channel.all_to_all(torch.cat(pieces), sent, expected).received
        for query, parts in zip(self._queries, parts_QW, strict=True):
            away = (head for rank, (head, _) in enumerate(parts) if rank != channel.rank)
            query.table.counters.bytes_sent += sum(8 * (len(head) + head.words) for head in away)
        return [*map(list, zip(*heads_WQ, strict=True))], [*map(Reader, received.split(expected))]

    def pool(self, outputs: Sequence[Tensor]) -> None:
        parts, targets = [], []
        for query, recording in zip(self._queries, self._recordings, strict=True):
            rows = [] if recording.lookup is None else list(recording.layout.rows)
            parts.append(allocate((sum(rows), query.table.dim), torch.float32, self.device))
            if rows:
                targets += parts[-1].split(rows)
                remote = sum(rows) - rows[self._channel.rank]
                query.table.counters.bytes_sent += 4 * query.table.dim * remote
        if self._local is not None:
            self._local.pool(targets)
        layouts = [recording.layout for recording in self._recordings]
        sums = uneven.reduce_scatter(self._channel, parts, layouts)
        for output, total, divisor in zip(outputs, sums, self._divisors, strict=True):
            output.copy_(total if divisor is None else total / divisor)

    def check_open(self) -> None:
        check_epochs(self.tables, self._epochs)

    def accumulate(self, grads: Sequence[Tensor | None]) -> list[ShardedTable]:
        """Only records the bags' gradients, sending nothing. Returns their tables."""
        tables = {}
        for i, (query, grad) in enumerate(zip(self._queries, grads, strict=True)):
            if grad is not None and query.trains:
                table = tables[query.table] = query.table
                table.open_for_gradient()
                if query.adds_gradient:
                    divisor = self._divisors[i]
                    self._recordings[i].add(grad.clone() if divisor is None else grad / divisor)
        return list(tables)
