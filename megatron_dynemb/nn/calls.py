"""The one path that every module's forward and prefetch take, for one feature or many."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.errors import table_error
from megatron_dynemb.nn import autograd
from megatron_dynemb.nn.table import Table
from megatron_dynemb.parallel import lookahead, pooling
from megatron_dynemb.parallel.channel import Channel, Header
from megatron_dynemb.parallel.fetch import PoolingWanted
from megatron_dynemb.parallel.lookup import Lookup, Query, check_offsets
from megatron_dynemb.parallel.phases import phase
from megatron_dynemb.parallel.pooling import PooledLookup


class Use(NamedTuple):
    """How a call's ids bear on admission and eviction."""

    counted: bool = True
    scores: Tensor | None = None
    ahead: bool = False  # a prefetch, which checks these like the call but needs only the ids


PLAIN = Use()


class Call(NamedTuple):
    """One feature's checked input, and the output that it needs."""

    query: Query
    output: autograd.Output
    table: Table


Calls = dict[int, Call]  # by position among all of a lookup's

# The calls are made inside, so that bad input on one rank raises on all of them.
MakeCalls = Callable[[], list[Call]]


@torch.compiler.disable
def look_up(tables: Sequence[Table], make_calls: MakeCalls) -> Sequence[Tensor]:
    """Collective over the tables' shard groups, with one exchange in each."""
    with phase("lookup", tables[0]._sharded):
        calls, groups = _checked(tables, make_calls)
        outputs: dict[int, Tensor] = {}

        def produce(lookup: Lookup | PooledLookup, some: Calls) -> None:
            """At once, since the next lookup may free the rows of this one."""
            results = autograd.attach(
                lookup, _queries(some), [call.output for call in some.values()]
            )
            outputs.update(zip(some, results, strict=True))

        def fetch(channel: Channel, some: Calls) -> None:
            queries = _queries(some)
            what, keep_rows = (
                _describe("lookup", channel, queries),
                any(q.needs_rows for q in queries),
            )
            produce(Lookup(channel, what, queries, keep_rows=keep_rows), some)

        for channel, group in groups:
            if pooled := _fetch_unless_pooled("lookup", channel, group, fetch):
                queries = _queries(pooled)
                produce(
                    PooledLookup(channel, _describe("lookup", channel, queries), queries), pooled
                )
        _track_recompute(calls)
        return [outputs[i] for i in range(len(calls))]


@torch.compiler.disable
def prefetch(tables: Sequence[Table], make_calls: MakeCalls, next_step: bool) -> None:
    """Collective, like `look_up`. Only training keeps rows, so nothing else is prefetched."""
    if not torch.is_grad_enabled():
        return
    operation = "prefetch for the next step" if next_step else "prefetch"

    def fetch(channel: Channel, some: Calls) -> None:
        queries = _queries(some)
        what = _describe(operation, channel, queries)
        if next_step:
            lookahead.route_for_next_step(channel, what, queries)
        else:
            Lookup(channel, what, queries, prefetch=True)

    with phase("lookup", tables[0]._sharded):
        for channel, group in _checked(tables, make_calls)[1]:
            if training := {i: call for i, call in group.items() if call.query.trains}:
                _fetch_unless_pooled(operation, channel, training, fetch)
            else:
                channel.agree("prefetch of frozen tables")


def _queries(calls: Calls) -> list[Query]:
    return [call.query for call in calls.values()]


def _fetch_unless_pooled(
    operation: str, channel: Channel, calls: Calls, fetch: Callable[[Channel, Calls], None]
) -> Calls:
    """Returns the calls that it did not fetch, because the ranks would pool them on their owners.

    A rank that would pool says so in the fetch's own handshake. So short bags pay for no vote.
    """
    queries = _queries(calls)
    try:
        if channel.size > 1 and pooling.wanted_tables(queries):
            header = Header(joinable=operation == "lookup", pooling=True)
            what = _describe(operation, channel, queries)
            columns = sorted({query.table.placement.column for query in queries})
            raise PoolingWanted(channel.agree(what, columns, header=header).joined)
        fetch(channel, calls)
        return {}
    except PoolingWanted as wanted:
        # A rank in `de.join` serves rows, and pools nothing.
        votes = [] if wanted.joined else pooling.vote(channel, "choosing where to pool", queries)
    pooled = dict(compress(calls.items(), votes))
    if rest := {i: call for i, call in calls.items() if i not in pooled}:
        fetch(channel, rest)
    return pooled


def _checked(
    tables: Sequence[Table], make_calls: MakeCalls
) -> tuple[list[Call], list[tuple[Channel, Calls]]]:
    """The calls, and the same by shard group. The widest is first, and hears of errors."""

    def widest_first(channel: Channel) -> tuple[int, tuple[int, ...]]:
        return -channel.size, channel.ranks

    widest = min({table._sharded.placement.channel for table in tables}, key=widest_first)
    with widest.sharing_errors(f"lookup of table {tables[0].name!r}"):
        if autograd.is_traced():
            problem = "a lookup cannot be traced or exported; to serve it, see de.export"
            raise table_error(tables[0].name, problem)
        calls = make_calls()
        groups: dict[Channel, Calls] = {}
        for i, call in enumerate(calls):
            groups.setdefault(call.query.table.placement.channel, {})[i] = call
        if len(groups) > 1:
            check_offsets([call.query for call in calls])
        zeros = [call.query for call in calls if call.query.table.spec.missing == "zeros"]
        if len({query.evaluating for query in zeros}) > 1:
            problem = "the tables of a collection must all be in training or all in evaluation"
            raise table_error(zeros[0].table.name, problem)
    return calls, sorted(groups.items(), key=lambda group: widest_first(group[0]))


def _describe(operation: str, channel: Channel, queries: Sequence[Query]) -> str:
    if channel.size == 1:
        return operation
    modes = {(True, False): "", (False, False): " (no grad)", (False, True): " (evaluation)"}
    tables = {f"{q.table.name!r}{modes[q.trains, q.evaluating]}" for q in queries}
    return f"{operation} of table {', '.join(sorted(tables))}"


def _track_recompute(calls: Sequence[Call]) -> None:
    """Counts lookups that a recompute still owes a backward. Finalize raises if any is left."""
    change = 1 if autograd.will_be_recomputed() else -1 if autograd.in_backward() else 0
    for call in calls if change else ():
        if call.table.training and not (table := call.query.table).frozen:
            table.awaiting_recompute = max(table.awaiting_recompute + change, 0)
