"""One lookup of any number of features: slots and rows in forward, local sums in backward."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.parallel import fetch, gradients, streams
from megatron_dynemb.parallel.channel import Channel, Header
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.parallel.working_set import WorkingSet


class Query(NamedTuple):
    """One feature's input. Tensors are contiguous, on the table's device, and int64 or float32."""

    table: ShardedTable
    ids: Tensor
    pooling: str = "none"
    offsets: Tensor | None = None
    num_bags: int = 0
    weights: Tensor | None = None
    padding: int | None = None
    counted: bool = True
    scores: Tensor | None = None
    trains: bool = False
    evaluating: bool = False  # of a table whose missing keys then read as zeros
    split_over_tp: bool = False
    feature: str | None = None

    @property
    def needs_rows(self) -> bool:
        """Whether backward will read the rows, for the gradient of the weights."""
        return self.weights is not None and self.weights.requires_grad and torch.is_grad_enabled()

    @property
    def adds_gradient(self) -> bool:
        """Unless the input is split, all tensor-parallel ranks get one gradient, to count once."""
        return self.split_over_tp or self.table.placement.site.tp_rank == 0


class Lookup:
    """Making one is collective over the tables' shard group. It changes no table.

    `keep_rows` keeps the rows readable until backward, for the gradient of weights. With
    `prefetch`, it returns while rows are still arriving.
    """

    def __init__(
        self,
        channel: Channel,
        what: str,
        queries: Sequence[Query],
        *,
        keep_rows: bool = False,
        prefetch: bool = False,
        may_free: bool = True,
    ) -> None:
        self._queries, self.device = queries, queries[0].table.device
        training = list(dict.fromkeys(query.table for query in queries if query.trains))
        bounded = bounded_tables(queries) if may_free else []
        evaluating = any(query.evaluating for query in queries)
        while True:
            full = any(table.is_full for table in bounded)
            header = Header(joinable=not prefetch, full=full, evaluating=evaluating)
            with channel.sharing_errors(what):
                self._sets = _choose_sets(channel, queries, training, keep_rows)
                sizes = [table.working.view.size for table in training]
                # A lookup that trains nothing need not fetch what the step has fetched already.
                borrowing = channel.size > 1 and not (keep_rows or evaluating)
                # A full rank is about to start over, and must not grow first.
                self._features, claim = claim_slots(
                    () if full else queries, self._sets, channel.size, borrowing=borrowing
                )
            try:
                self._fetch(channel, what, claim, header, prefetch)
                break
            except fetch.WorkingSetFull as signal:
                if signal.joined:  # ranks that have left cannot take part
                    bounded = []
                else:
                    free_working_sets(bounded)

        self._epochs = {table: table.epoch for table in self._sets}
        self._rows = [s.buffers for s in self._sets.values()] if keep_rows else None
        for table, size in zip(training, sizes, strict=True):
            table.counters.distinct_ids += table.working.view.size - size
        if not prefetch:
            self._wait_for_rows()

    def __len__(self) -> int:
        return len(self._queries)

    def _fetch(
        self, channel: Channel, what: str, claim: kernels.Claim, header: Header, prefetch: bool
    ) -> None:
        sets = list(self._sets.values())
        with streams.filling_aside(sets, channel.size, claim) if prefetch else nullcontext():
            if request := fetch.request_rows(channel, what, self._sets, claim.routes, header):
                fetch.receive_rows(request, self._sets, asynchronous=prefetch)
            fetch.copy_own_rows(sets, claim.copies, bool(header.evaluating))

    def _wait_for_rows(self) -> None:
        for i, query in enumerate(self._queries):
            if query.trains:
                table = query.table
                table.finalized = False
                table.counters.ids += query.ids.numel()
                if table.working.arriving:
                    table.working.wait(self._features.last_slot(i))

    def pool(self, outputs: Sequence[Tensor]) -> None:
        """Fills one float32 output for each query."""
        self._features.pool(outputs)

    def check_open(self) -> None:
        check_epochs(self._epochs)

    def weight_gradients(self, feature: int, grad: Tensor) -> Tensor:
        return self._features.weight_gradients(feature, grad, self._queries[feature].ids.numel())

    def accumulate(self, grads: Sequence[Tensor | None]) -> list[ShardedTable]:
        """Adds the outputs' gradients into the slots, sending nothing. Returns their tables."""
        moved: dict[ShardedTable, int] = {}  # ids whose slots were freed since the forward
        counted: list[Tensor | None] = []
        for query, grad in zip(self._queries, grads, strict=True):
            table = query.table
            if grad is not None and query.trains:
                freed = self._sets[table] is not table.working
                moved[table] = moved.get(table, 0) + (query.ids.numel() if freed else 0)
                counted.append(grad if query.adds_gradient else None)
            else:
                counted.append(None)
        for table, new_slots in moved.items():
            table.reopen()
            table.has_gradient = True
            table.working.reserve_gradients(new_slots)
        self._features.accumulate(counted, [q.table.working.view for q in self._queries])
        return list(moved)


def bounded_tables(queries: Sequence[Query]) -> list[ShardedTable]:
    bounded = (
        q.table for q in queries if q.trains and q.table.spec.exchange.working_set_bytes is not None
    )
    return list(dict.fromkeys(bounded))


def free_working_sets(tables: Sequence[ShardedTable]) -> None:
    """Collective over the tables' shard group."""
    for table in tables:
        table.note_peak()
    gradients.send_to_owners("freeing the working set", tables)
    for table in tables:
        table.replace_working_set()


def check_epochs(epochs: dict[ShardedTable, int]) -> None:
    for table, epoch in epochs.items():
        if table.epoch != epoch:
            raise table_error(
                table.name,
                "backward reached a lookup from before the last optimizer step, write, erase or "
                "load. Run backward before those, or run the forward again",
            )


def in_message_order(tables: Iterable[ShardedTable]) -> list[ShardedTable]:
    return sorted(set(tables), key=lambda table: table.placement.column)


def _choose_sets(
    channel: Channel, queries: Sequence[Query], training: list[ShardedTable], keep_rows: bool
) -> dict[ShardedTable, WorkingSet]:
    sets = {table: table.working for table in training}
    for query in queries:
        table = query.table
        if table not in sets:
            table.scratch.clear()
            sets[table] = WorkingSet(table.outline) if keep_rows else table.scratch
    return sets if channel.size == 1 else {table: sets[table] for table in in_message_order(sets)}


def _features_of(
    queries: Sequence[Query], sets: dict[ShardedTable, WorkingSet]
) -> kernels.Features:
    features = kernels.Features()
    for query in queries:
        features.add(sets[query.table].view, *query[1:9])  # from `ids` to `scores`
    return features


def check_offsets(queries: Sequence[Query]) -> None:
    """Raises for the first bad offset."""
    sets = {query.table: query.table.scratch for query in queries}
    if bad := _features_of(queries, sets).find_bad_offset([s.view for s in sets.values()]):
        raise _offset_error(queries[bad[0]], bad[1])


def claim_slots(
    queries: Sequence[Query],
    sets: dict[ShardedTable, WorkingSet],
    world: int = 1,
    *,
    borrowing: bool = False,
    locating: bool = True,
) -> tuple[kernels.Features, kernels.Claim]:
    """Checks the offsets, gives every id a slot in its table's set, and finds the new slots' rows.

    Args:
        sets: With a `world` of several ranks, `in_message_order`.
        borrowing: Other sets use the rows that their table's working set has.
        locating: Rows that this rank owns are searched for in its shard.
    """
    features, new_slots = _features_of(queries, sets), dict.fromkeys(sets, 0)
    for query in queries:
        new_slots[query.table] += query.ids.numel()
    most = 0
    for table, count in new_slots.items():
        sets[table].reserve(count)
        if world > 1:
            most += table.with_copies(len(sets[table]) + count - sets[table].view.routed)
    lenders = [t.working for t in sets if t.working is not sets[t]] if borrowing else []
    for lender in lenders:
        lender.settle()
    parents = [table.working.view for table in sets] if lenders else []
    claim = features.claim([s.view for s in sets.values()], parents, locating, world, most)
    if claim.bad_offset is not None:
        raise _offset_error(queries[claim.bad_offset[0]], claim.bad_offset[1])
    for table, last_slot in zip(sets, claim.borrowed, strict=True) if lenders else ():
        table.working.wait(last_slot)
    return features, claim


def input_error(table: ShardedTable, feature: str | None, problem: str) -> TableError:
    return table_error(table.name, problem if feature is None else f"in {feature!r}, {problem}")


def _offset_error(query: Query, at: int) -> TableError:
    assert query.offsets is not None
    offset, num_ids = int(query.offsets[at]), query.ids.numel()
    if at == 0:
        problem = f"offsets must start at 0, not {offset}"
    elif offset > num_ids:
        problem = f"offsets[{at}] is {offset}, past the end of the {num_ids} ids"
    else:
        before = int(query.offsets[at - 1])
        problem = f"offsets must not decrease, but offsets[{at}] is {offset}, after {before}"
    return input_error(query.table, query.feature, problem)
