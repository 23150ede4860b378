"""Pooling on the owner: ids go out, and each owner returns its part of every bag's sum.

A bag then costs one row from each owner, however long it is.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from megatron_dynemb.kernels import HOST
from megatron_dynemb.parallel import bags
from megatron_dynemb.parallel.channel import Agreement, Channel, Header, on_device, tag_of
from megatron_dynemb.parallel.fetch import PoolingWanted
from megatron_dynemb.parallel.lookup import Lookup, bounded_tables, check_epochs, free_working_sets
from megatron_dynemb.parallel.placement import ALONE
from megatron_dynemb.parallel.query import Query
from megatron_dynemb.parallel.recordings import Recording
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.parallel.slots import check_offsets
from megatron_dynemb.store import allocate

SOME = 1
"""As a header's `pooling`, it calls for a vote. Higher ones name all the features of a lookup."""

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
        ids, count = totals.get(query.table, (0, 0))
        totals[query.table] = ids + query.ids.numel(), count + query.num_bags
    return [
        table
        for table, (ids, count) in totals.items()
        if table.spec.exchange.pooling == "owner"
        or ids >= IDS_PER_OWNER * max(table.placement.spread.size, 2) * max(count, 1)
    ]


def propose(channel: Channel, what: str, queries: Sequence[Query], header: Header) -> Agreement:
    """Takes the place of a fetch's handshake, so that short bags pay for no vote. Collective."""
    columns = sorted({query.table.placement.column for query in queries})
    return channel.agree(what, columns, header=header)


def vote(channel: Channel, what: str, queries: Sequence[Query]) -> list[bool]:
    """Which queries pool on the owner: those whose table any rank wants to. Collective."""
    columns = [table.placement.column for table in wanted_tables(queries)]
    ones_WT = allocate((channel.size, len(columns)), torch.int64, HOST).fill_(1)
    votes = channel.agree(what, columns, ones_WT, all_columns=True).counts_WT.sum(0).tolist()
    return [can_pool(query) and votes[query.table.placement.column] > 0 for query in queries]


class PooledLookup:
    """Has the methods of a `Lookup`. Making one and `pool` are collective over the shard group.

    Unless the ranks have `voted`, it raises `PoolingWanted` if any would not pool these features.
    """

    def __init__(
        self, channel: Channel, what: str, queries: Sequence[Query], *, voted: bool
    ) -> None:
        self._channel, self._queries, self.device = channel, queries, queries[0].table.device
        self.tables = [query.table for query in queries]
        pooling = f"{what}, pooling {[query.feature for query in queries]} on their owners"
        with channel.sharing_errors(pooling):
            check_offsets(queries)
            self._cuts = bags.cut(queries)
        bounded = bounded_tables(dict.fromkeys(q.table for q in queries if q.trains))
        full = any(table.is_full for table in bounded)
        if voted:
            agreed = channel.agree(on_device(pooling, self.device), header=Header(full=full))
        else:
            header = Header(joinable=True, full=full, pooling=SOME + 1 + tag_of(pooling))
            if not (agreed := propose(channel, what, queries, header)).pooling_alike:
                raise PoolingWanted(agreed.joined)
        if agreed.full:
            free_working_sets(bounded)

        owned: list[Query] = []
        self._recordings: list[Recording] = []
        for cut, arrived in zip(self._cuts, bags.send(channel, queries, self._cuts), strict=True):
            travels = cut.owners != range(channel.rank, channel.rank + 1)
            self._recordings.append(Recording(arrived.bags, cut.owners, len(owned), travels))
            owned += arrived.parts
        self._local = Lookup(ALONE, pooling, owned, may_free=False) if owned else None
        for query, recording in zip(queries, self._recordings, strict=True):
            if channel.rank in recording.owners:
                recording.lookup = self._local
            if query.trains:
                query.table.recordings.append(recording)
                query.table.finalized = False
        self._epochs = [table.epoch for table in self.tables]

    def pool(self, outputs: Sequence[Tensor]) -> None:
        """Each output is the sum of the owners' parts, in rank order."""
        me = self._channel.rank
        sizes_W: list[list[int]] = [[] for _ in range(self._channel.size)]
        for table, recording in zip(self.tables, self._recordings, strict=True):
            for owner in recording.owners if recording.travels else ():
                sizes_W[owner].append(recording.bags[me] * table.dim)
        message, sent = self._pool_for_owned(outputs)
        received = self._channel.all_to_all(message, sent, [*map(sum, sizes_W)]).received
        parts_W = _by_rank(received, sizes_W)
        for output, cut, recording in zip(outputs, self._cuts, self._recordings, strict=True):
            if recording.travels:
                flat = output.view(-1).copy_(next(parts_W[cut.owners.start]))
                for owner in cut.owners[1:]:
                    flat += next(parts_W[owner])
                if cut.divisor is not None:
                    output /= cut.divisor

    def _pool_for_owned(self, outputs: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """A message of the parts that this rank owns, and their size for each rank."""
        me, ranks = self._channel.rank, range(self._channel.size)
        sizes_W: list[list[int]] = [[] for _ in ranks]
        wholes = []  # for each feature that it owns, the output if this rank alone fills that
        for table, recording, output in zip(self.tables, self._recordings, outputs, strict=True):
            if recording.lookup is not None:
                wholes.append(whole := None if recording.travels else output)
                for rank, count in enumerate(recording.bags):
                    if rank != me or whole is None:
                        sizes_W[rank].append(count * table.dim)
                others = sum(recording.bags) - recording.bags[me]
                table.counters.bytes_sent += 4 * table.dim * others
        sent = [*map(sum, sizes_W)]
        message = allocate(sum(sent), torch.float32, self.device)
        if self._local is not None:
            parts_W = _by_rank(message, sizes_W)
            self._local.pool(
                [
                    next(parts_W[rank]) if rank != me or whole is None else whole
                    for whole in wholes
                    for rank in ranks
                ]
            )
        return message, sent

    def check_open(self) -> None:
        check_epochs(self.tables, self._epochs)

    def accumulate(self, grads: Sequence[Tensor | None]) -> list[ShardedTable]:
        """Adds this rank's own parts and records the rest, sending nothing. Returns the tables."""
        tables: dict[ShardedTable, None] = {}
        own: dict[int, Tensor] = {}
        for query, cut, recording, grad in zip(
            self._queries, self._cuts, self._recordings, grads, strict=True
        ):
            if grad is not None and query.trains:
                tables[query.table] = None
                query.table.open_for_gradient()
                if query.adds_gradient:
                    grad = grad if cut.divisor is None else grad / cut.divisor
                    if recording.lookup is not None:
                        own[recording.first + self._channel.rank] = grad
                    if recording.travels:
                        recording.add(grad)
        if own and self._local is not None:
            self._local.accumulate_some(own)
        return list(tables)


def _by_rank(message: Tensor, sizes_W: list[list[int]]) -> list[Iterator[Tensor]]:
    """For each rank, the pieces of its segment."""
    pieces = iter(message.split_with_sizes([*chain(*sizes_W)]))
    return [iter([*islice(pieces, len(sizes))]) for sizes in sizes_W]
