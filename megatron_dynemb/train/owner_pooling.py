"""Pooling on the owner: ids go out, and each owner returns its part of every bag's sum.

A bag then costs one row from each owner, however long it is. All ranks must do the same with a
feature, so they vote if the first handshake shows that some want this and others do not.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.comm.group import ALONE, Group, raise_on_all_ranks
from megatron_dynemb.comm.handshake import Handshake, Header, tag_of
from megatron_dynemb.store import allocate
from megatron_dynemb.table.sharded_table import ShardedTable
from megatron_dynemb.table.step_state import PendingBagGrad
from megatron_dynemb.train import bag_routing
from megatron_dynemb.train.lookup import (
    Lookup,
    check_epochs,
    check_offsets,
    free_working_sets,
    in_message_order,
    with_bounded_working_sets,
)
from megatron_dynemb.train.query import Query, label_of_queries

IDS_PER_OWNER = 8
"""By default, a table pools on its owners when bags average this many ids for each (or for two)."""

_VOTE = 1  # as a header's `pooling`; a higher value is a hash of all the features of a lookup


class Vote(NamedTuple):
    fetched: list[Query]
    pooled: list[Query]


def wanted_tables(group: Group, queries: Sequence[Query]) -> set[ShardedTable]:
    """The tables that this rank would pool on their owners."""
    if group.size == 1 or not any(
        q.ids.numel() >= 2 * IDS_PER_OWNER * q.num_bags or q.table.spec.exchange.pooling == "owner"
        for q in queries
    ):
        return set()  # the usual answer, which every lookup waits for
    totals: dict[ShardedTable, tuple[int, int]] = {}
    for query in filter(_can_pool, queries):
        ids, bags = totals.get(query.table, (0, 0))
        totals[query.table] = ids + query.ids.numel(), bags + query.num_bags
    return {
        table
        for table, (ids, bags) in totals.items()
        if table.spec.exchange.pooling == "owner"
        or ids >= IDS_PER_OWNER * max(table.placement.shard_ranks.size, 2) * max(bags, 1)
    }


def _can_pool(query: Query) -> bool:
    """A maximum, and the gradient of weights, need the rows themselves."""
    return (
        query.pooling in ("sum", "mean")
        and query.table.spec.exchange.pooling != "rows"
        and not query.table.is_column_wise
        and not query.needs_rows
    )


def lookups(
    group: Group, queries: Sequence[Query], handshake: Handshake | None
) -> Iterator["Lookup | OwnerPooledLookup"]:
    """Yields lookups that are ready to `pool`, and between them cover the queries. Collective.

    Args:
        handshake: The one in which this rank has heard that another wants to pool on the owners,
            or None if this rank wants to itself.
    """
    if handshake is None:
        wanted = wanted_tables(group, queries)
        if all(query.table in wanted and _can_pool(query) for query in queries):
            whole = OwnerPooledLookup(group, queries)
            if (handshake := whole.route(voted=False)).pooling_alike:
                whole.send_ids(handshake)
                yield whole
                return
        else:
            label = label_of_queries("lookup", group, queries)
            handshake = call_for_vote(group, label, queries, joinable=True)
    fetched, pooled = vote(group, queries, handshake)
    if fetched:
        lookup = Lookup(group, label_of_queries("lookup", group, fetched), fetched)
        lookup.route()
        lookup.fetch()
        yield lookup
    if pooled:
        rest = OwnerPooledLookup(group, pooled)
        rest.send_ids(rest.route(voted=True))
        yield rest


def call_for_vote(
    group: Group, label: str, queries: Sequence[Query], *, joinable: bool
) -> Handshake:
    return _in_place_of_fetch(group, label, queries, Header(joinable=joinable, pooling=_VOTE))


def _in_place_of_fetch(
    group: Group, label: str, queries: Sequence[Query], header: Header
) -> Handshake:
    """Matches the handshake of ranks that fetch, so that a job of short bags pays for no vote."""
    indices = sorted({query.table.placement.table_index for query in queries})
    return group.handshake(label, indices, header=header, device=queries[0].table.device)


def vote(group: Group, queries: Sequence[Query], handshake: Handshake) -> Vote:
    """A table pools on its owners if any rank wants it to. Collective, after `handshake`."""
    if handshake.joined:  # a rank in `de.join` serves rows, and pools nothing
        return Vote(list(queries), [])
    tables, wanted = in_message_order(q.table for q in queries), wanted_tables(group, queries)
    indices = [table.placement.table_index for table in tables]
    mine_WT = torch.tensor([[int(t in wanted) for t in tables]] * group.size, device="cpu")
    votes_T = group.handshake("choosing where to pool", indices, mine_WT).recv_counts_WT.sum(0)
    chosen = {table for table, votes in zip(tables, votes_T.tolist(), strict=True) if votes}
    result = Vote([], [])
    for query in queries:
        (result.pooled if query.table in chosen and _can_pool(query) else result.fetched).append(
            query
        )
    return result


class OwnerPooledLookup:
    """Forward calls `route`, `send_ids` and `pool`, which are collective over the shard group.

    To backward it looks like a `Lookup`.
    """

    def __init__(self, group: Group, queries: Sequence[Query]) -> None:
        self._group, self.queries, self.device = group, queries, queries[0].table.device
        self.tables = [query.table for query in queries]
        self._label = label_of_queries("lookup", group, queries)
        features = [query.feature for query in queries]
        self._own_label = f"{self._label}, pooling {features} on their owners"
        self._bounded = with_bounded_working_sets(
            dict.fromkeys(q.table for q in queries if q.trains)
        )

    def route(self, *, voted: bool) -> Handshake:
        """Splits the bags by owner, and shakes hands.

        Unless the ranks have `voted`, the lookup can go on only if they are `pooling_alike`.
        """
        with raise_on_all_ranks(self._own_label, self._group, deferred=True):
            check_offsets(self.queries)
            self._splits = bag_routing.split_by_owner(self.queries)
        header = Header(full=any(table.step.is_full for table in self._bounded))
        if voted:
            return self._group.handshake(self._own_label, header=header, device=self.device)
        header = header._replace(joinable=True, pooling=_VOTE + 1 + tag_of(self._own_label))
        return _in_place_of_fetch(self._group, self._label, self.queries, header)

    def send_ids(self, handshake: Handshake) -> None:
        """Sends each owner its part of the bags. It looks up the parts that it gets, locally."""
        if handshake.full:
            free_working_sets(self._bounded)
        me, arrivals = self._group.rank, bag_routing.send(self._group, self.queries, self._splits)
        owned = [part for arrival in arrivals for part in arrival.parts]
        self._local = Lookup(ALONE, self._own_label, owned) if owned else None
        if self._local is not None:
            self._local.route(may_free=False)
            self._local.fetch()
        self._pending: list[PendingBagGrad] = []
        first_part = 0
        for query, (owners, _, _), arrival in zip(
            self.queries, self._splits, arrivals, strict=True
        ):
            accumulate = self._local.accumulate_some if self._local and me in owners else None
            travels = owners != range(me, me + 1)
            pending = PendingBagGrad(arrival.num_bags, owners, travels, first_part, accumulate)
            self._pending.append(pending)
            first_part += len(arrival.parts)
            if query.trains:
                query.table.step.note_owner_pooling(pending)
        self._epochs = [table.step.epoch for table in self.tables]

    def pool(self, outputs: Sequence[Tensor]) -> None:
        """Fills each output with the sum of the owners' parts, in rank order."""
        me = self._group.rank
        sizes_W: list[list[int]] = [[] for _ in range(self._group.size)]
        for table, pending in zip(self.tables, self._pending, strict=True):
            for owner in pending.owners if pending.travels else ():
                sizes_W[owner].append(pending.num_bags[me] * table.dim)
        message, send_counts = self._pool_for_owned(outputs)
        recv_counts = [*map(sum, sizes_W)]
        received = self._group.all_to_all_single(message, send_counts, recv_counts).received
        parts_W = _by_rank(received, sizes_W)
        for output, split, pending in zip(outputs, self._splits, self._pending, strict=True):
            if pending.travels:
                flat = output.view(-1).copy_(next(parts_W[split.owners.start]))
                for owner in split.owners[1:]:
                    flat += next(parts_W[owner])
                if split.divisor is not None:
                    output /= split.divisor

    def _pool_for_owned(self, outputs: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        """Returns a message of the parts that this rank owns, and its size for each rank."""
        me, ranks = self._group.rank, range(self._group.size)
        sizes_W: list[list[int]] = [[] for _ in ranks]
        wholes = []  # for each feature that it owns, the output if this rank alone fills that
        for table, pending, output in zip(self.tables, self._pending, outputs, strict=True):
            if pending.accumulate is not None:
                wholes.append(whole := None if pending.travels else output)
                for rank, count in enumerate(pending.num_bags):
                    if rank != me or whole is None:
                        sizes_W[rank].append(count * table.dim)
                others = sum(pending.num_bags) - pending.num_bags[me]
                table.counters.add_bytes_sent(4 * table.dim * others)
        send_counts = [*map(sum, sizes_W)]
        message = allocate(sum(send_counts), torch.float32, self.device)
        if self._local is not None:
            parts_W = _by_rank(message, sizes_W)
            self._local.pool(
                [
                    next(parts_W[rank]) if rank != me or whole is None else whole
                    for whole in wholes
                    for rank in ranks
                ]
            )
        return message, send_counts

    def check_same_step(self) -> None:
        check_epochs(self.tables, self._epochs)

    def accumulate(self, grads: Sequence[Tensor | None]) -> list[ShardedTable]:
        """Adds this rank's own parts, keeps the rest for finalize, and returns the tables."""
        tables: dict[ShardedTable, None] = {}
        own: dict[int, Tensor] = {}
        for query, split, pending, grad in zip(
            self.queries, self._splits, self._pending, grads, strict=True
        ):
            if grad is not None and query.trains:
                tables[query.table] = None
                query.table.step.open_for_gradient()
                if query.adds_gradient:
                    grad = grad if split.divisor is None else grad / split.divisor
                    if pending.accumulate is not None:
                        own[pending.first_part + self._group.rank] = grad
                    if pending.travels:
                        pending.add(grad)
        if own and self._local is not None:
            self._local.accumulate_some(own)
        return list(tables)


def _by_rank(message: Tensor, sizes_W: list[list[int]]) -> list[Iterator[Tensor]]:
    """For each rank, the pieces of its segment."""
    pieces = iter(message.split_with_sizes([*chain(*sizes_W)]))
    return [iter([*islice(pieces, len(sizes))]) for sizes in sizes_W]
