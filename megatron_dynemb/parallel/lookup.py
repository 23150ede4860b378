"""One lookup of any number of features: slots and rows in forward, local sums in backward."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext

from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.errors import table_error
from megatron_dynemb.parallel import fetch, gradients, streams
from megatron_dynemb.parallel.channel import Channel, Header
from megatron_dynemb.parallel.query import Query
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.parallel.slots import Sets, claim_slots, in_message_order
from megatron_dynemb.parallel.working_set import WorkingSet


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
        # The tables that train, and how many slots each has had so far.
        sizes = {q.table: q.table.working.view.size for q in queries if q.trains}
        bounded = bounded_tables(sizes) if may_free else []
        evaluating = len(sizes) < len(queries) and any(query.evaluating for query in queries)
        while True:
            full = bool(bounded) and any(table.is_full for table in bounded)
            header = Header(joinable=not prefetch, full=full, evaluating=evaluating)
            with channel.sharing_errors(what):
                self._sets = _choose_sets(channel, queries, sizes, keep_rows)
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
                sizes = {table: table.working.view.size for table in sizes}

        self.tables = list(self._sets)
        self._epochs = [table.epoch for table in self.tables]
        self._rows = [s.buffers for s in self._sets.values()] if keep_rows else None
        for table, size in sizes.items():
            table.counters.distinct_ids += table.working.view.size - size
        if not prefetch:
            self._wait_for_rows()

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
        check_epochs(self.tables, self._epochs)

    def weight_gradients(self, feature: int, grad: Tensor) -> Tensor:
        return self._features.weight_gradients(feature, grad, self._queries[feature].ids.numel())

    def accumulate(self, grads: Sequence[Tensor | None]) -> list[ShardedTable]:
        """Adds the outputs' gradients into the slots, sending nothing. Returns their tables."""
        moved: dict[ShardedTable, int] = {}  # ids whose slots were freed since the forward
        counted, targets, sets = list(grads), [], self._sets
        for i, query in enumerate(self._queries):
            table = query.table
            targets.append(table.working.view)
            if counted[i] is not None and query.trains:
                ids = moved.get(table, 0)
                moved[table] = ids if sets[table] is table.working else ids + query.ids.numel()
            if not query.adds_gradient:
                counted[i] = None
        for table, new_slots in moved.items():
            table.open_for_gradient()
            table.working.reserve_gradients(new_slots)
        self._features.accumulate(counted, targets)
        return list(moved)

    def accumulate_some(self, grads: Mapping[int, Tensor]) -> None:
        """As `accumulate`, for the features with these numbers."""
        self.accumulate([*map(grads.get, range(len(self._queries)))])


def bounded_tables(training: Iterable[ShardedTable]) -> list[ShardedTable]:
    return [table for table in training if table.spec.exchange.working_set_bytes is not None]


def free_working_sets(tables: Sequence[ShardedTable]) -> None:
    """Collective over the tables' shard group."""
    for table in tables:
        table.note_peak()
    gradients.send_to_owners("freeing the working set", tables)
    for table in tables:
        table.replace_working_set()


def check_epochs(tables: list[ShardedTable], epochs: list[int]) -> None:
    for table, epoch in zip(tables, epochs, strict=True):
        if table.epoch != epoch:
            raise table_error(
                table.name,
                "backward reached a lookup from before the last optimizer step, write, erase or "
                "load. Run backward before those, or run the forward again",
            )


def _choose_sets(
    channel: Channel, queries: Sequence[Query], training: Iterable[ShardedTable], keep_rows: bool
) -> Sets:
    sets = {table: table.working for table in training}
    for query in queries if len(sets) < len(queries) else ():
        if (table := query.table) not in sets:
            table.scratch.clear()
            sets[table] = WorkingSet(table.outline) if keep_rows else table.scratch
    return sets if channel.size == 1 else {table: sets[table] for table in in_message_order(sets)}
