"""The one path that every module's forward and prefetch take, for one feature or many."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.errors import table_error
from megatron_dynemb.nn import autograd
from megatron_dynemb.nn.table import Table
from megatron_dynemb.parallel import lookahead
from megatron_dynemb.parallel.channel import Channel
from megatron_dynemb.parallel.lookup import Lookup, Query
from megatron_dynemb.parallel.phases import phase
from megatron_dynemb.parallel.sharded_table import ShardedTable


class Use(NamedTuple):
    """How a call's ids bear on admission and eviction."""

    counted: bool = True
    scores: Tensor | None = None
    whole: bool = True  # False for a prefetch, which has the ids alone


PLAIN, AHEAD = Use(), Use(whole=False)


class Call(NamedTuple):
    """One feature's checked input, and the output that it needs."""

    query: Query
    output: autograd.Output
    table: Table


# The calls are made inside, so that bad input on one rank raises on all of them.
MakeCalls = Callable[[], list[Call]]


@torch.compiler.disable
def look_up(first: ShardedTable, make_calls: MakeCalls) -> Sequence[Tensor]:
    """Collective over the shard group of `first`, which must be that of all the tables."""
    with phase("lookup", first):
        channel, calls = _checked(first, make_calls)
        queries = [call.query for call in calls]
        keep_rows = torch.is_grad_enabled() and any(
            query.weights is not None and query.weights.requires_grad for query in queries
        )
        lookup = Lookup(
            channel, _describe("lookup", channel, queries), queries, keep_rows=keep_rows
        )
        _track_recompute(calls)
        return autograd.attach(lookup, queries, [call.output for call in calls])


@torch.compiler.disable
def prefetch(first: ShardedTable, make_calls: MakeCalls, next_step: bool) -> None:
    """Collective, like `look_up`. Only training keeps rows, so nothing else is prefetched."""
    if not torch.is_grad_enabled():
        return
    with phase("lookup", first):
        channel, calls = _checked(first, make_calls)
        queries = [call.query for call in calls if call.query.trains]
        if not queries:
            channel.agree("prefetch of frozen tables")
        elif next_step:
            what = _describe("prefetch for the next step", channel, queries)
            lookahead.route_for_next_step(channel, what, queries)
        else:
            Lookup(channel, _describe("prefetch", channel, queries), queries, prefetch=True)


def _checked(first: ShardedTable, make_calls: MakeCalls) -> tuple[Channel, list[Call]]:
    channel = first.placement.channel
    with channel.sharing_errors(f"lookup of table {first.name!r}"):
        calls = make_calls()
        for call in calls:
            if (table := call.query.table).placement.channel is not channel:
                problem = f"it is in a collection with {first.name!r}, but on other ranks"
                raise table_error(table.name, problem)
        zeros = [call.query for call in calls if call.query.table.spec.missing == "zeros"]
        if len({query.evaluating for query in zeros}) > 1:
            problem = "the tables of a collection must all be in training or all in evaluation"
            raise table_error(zeros[0].table.name, problem)
    return channel, calls


def _describe(operation: str, channel: Channel, queries: Sequence[Query]) -> str:
    if channel.size == 1:
        return operation
    modes = {(True, False): "", (False, False): " (no grad)", (False, True): " (evaluation)"}
    tables = {f"{q.table.name!r}{modes[q.trains, q.evaluating]}" for q in queries}
    return f"{operation} of table {', '.join(sorted(tables))}"


def _track_recompute(calls: Sequence[Call]) -> None:
    """Counts lookups that a recompute still owes a backward. Finalize raises if any is left."""
    if autograd.will_be_recomputed():
        for call in calls:
            call.query.table.awaiting_recompute += call.table.requires_grad and call.table.training
    elif autograd.in_backward():
        for query, _, _ in calls:
            if query.trains and query.table.awaiting_recompute:
                query.table.awaiting_recompute -= 1
