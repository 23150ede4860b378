"""The one path that every module's forward and prefetch take, for one feature or many."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.errors import table_error
from megatron_dynemb.nn import autograd
from megatron_dynemb.nn.autograd import Call
from megatron_dynemb.nn.table import Table
from megatron_dynemb.parallel import lookahead, pooling
from megatron_dynemb.parallel.channel import Channel, Header
from megatron_dynemb.parallel.fetch import PoolingWanted
from megatron_dynemb.parallel.lookup import Lookup
from megatron_dynemb.parallel.phases import phase
from megatron_dynemb.parallel.pooling import PooledLookup
from megatron_dynemb.parallel.slots import check_offsets


class Use(NamedTuple):
    """How a call's ids bear on admission and eviction."""

    counted: bool = True
    scores: Tensor | None = None
    ahead: bool = False  # a prefetch, which checks these like the call but needs only the ids


PLAIN = Use()


# The calls are made inside, so that bad input on one rank raises on all of them.
MakeCalls = Callable[[], list[Call]]


@torch.compiler.disable
def look_up(tables: Sequence[Table], make_calls: MakeCalls) -> dict[Any, Any]:
    """Each feature's output. Collective, with one exchange in each of the tables' shard groups."""
    with phase("lookup", tables[0]._sharded):
        calls, groups = _checked(tables, make_calls)
        outputs: dict[Any, Any] = {call.feature: None for call in calls}  # in their order

        def produce(lookup: Lookup | PooledLookup, some: list[Call]) -> None:
            """At once, since the next lookup may free the rows of this one."""
            for call, rows in zip(some, autograd.attach(lookup, some), strict=True):
                ragged = call.ragged
                outputs[call.feature] = rows if ragged is None else ragged._replace(values=rows)

        def fetch(channel: Channel, some: list[Call]) -> None:
            keep_rows = any(call.needs_rows for call in some if call.weights is not None)
            what = _describe("lookup", channel, some)
            produce(Lookup(channel, what, some, keep_rows=keep_rows), some)

        def pool(channel: Channel, some: list[Call], *, voted: bool) -> None:
            what = _describe("lookup", channel, some)
            produce(PooledLookup(channel, what, some, voted=voted), some)

        for channel, group in groups:
            _fetch_or_pool("lookup", channel, group, fetch, pool)
        _track_recompute(calls)
        return outputs


@torch.compiler.disable
def prefetch(tables: Sequence[Table], make_calls: MakeCalls, next_step: bool) -> None:
    """Collective, like `look_up`. Only training keeps rows, so nothing else is prefetched."""
    if not torch.is_grad_enabled():
        return
    operation = "prefetch for the next step" if next_step else "prefetch"

    def fetch(channel: Channel, some: list[Call]) -> None:
        what = _describe(operation, channel, some)
        if next_step:
            lookahead.route_for_next_step(channel, what, some)
        else:
            Lookup(channel, what, some, prefetch=True)

    with phase("lookup", tables[0]._sharded):
        for channel, group in _checked(tables, make_calls)[1]:
            if training := [call for call in group if call.trains]:
                _fetch_or_pool(operation, channel, training, fetch)
            else:
                channel.agree("prefetch of frozen tables")


def _fetch_or_pool(
    operation: str,
    channel: Channel,
    calls: list[Call],
    fetch: Callable[[Channel, list[Call]], None],
    pool: Callable[..., None] | None = None,
) -> None:
    """Pools the calls that any rank would pool on their owners, and fetches for the others.

    Ranks vote only if the first handshake shows that they do not all pool nothing, or everything.
    """
    try:
        if channel.size == 1 or not (wanted := set(pooling.wanted_tables(calls))):
            return fetch(channel, calls)
        if pool and all(call.table in wanted and pooling.can_pool(call) for call in calls):
            return pool(channel, calls, voted=False)
        header = Header(joinable=pool is not None, pooling=pooling.SOME)
        what = _describe(operation, channel, calls)
        joined = pooling.propose(channel, what, calls, header).joined
    except PoolingWanted as signal:
        joined = signal.joined
    # A rank in `de.join` serves rows, and pools nothing.
    votes = [] if joined else pooling.vote(channel, "choosing where to pool", calls)
    pooled = dict.fromkeys(compress(calls, votes))
    if rest := [call for call in calls if call not in pooled]:
        fetch(channel, rest)
    if pool and pooled:
        pool(channel, list(pooled), voted=True)


def _checked(
    tables: Sequence[Table], make_calls: MakeCalls
) -> tuple[list[Call], list[tuple[Channel, list[Call]]]]:
    """The calls, and the same by shard group. The widest is first, and hears of errors."""
    channels = {table._sharded.placement.channel for table in tables}
    widest = min(channels, key=_widest_first) if len(channels) > 1 else next(iter(channels))
    with widest.sharing_errors(f"lookup of table {tables[0].name!r}"):
        if autograd.is_traced():
            problem = "a lookup cannot be traced or exported; to serve it, see de.export"
            raise table_error(tables[0].name, problem)
        calls = make_calls()
        groups = [(widest, calls)] if len(channels) == 1 else _by_channel(calls)
        if len(groups) > 1:
            check_offsets(calls)
        if len({call.training for call in calls}) > 1:
            _check_modes(calls)
    return calls, groups


def _check_modes(calls: list[Call]) -> None:
    zeros = [call for call in calls if call.table.spec.missing == "zeros"]
    if len({call.evaluating for call in zeros}) > 1:
        problem = "the tables of a collection must all be in training or all in evaluation"
        raise table_error(zeros[0].table.name, problem)


def _by_channel(calls: list[Call]) -> list[tuple[Channel, list[Call]]]:
    groups: dict[Channel, list[Call]] = {}
    for call in calls:
        groups.setdefault(call.table.placement.channel, []).append(call)
    return sorted(groups.items(), key=lambda group: _widest_first(group[0]))


def _widest_first(channel: Channel) -> tuple[int, Any]:
    return -channel.size, channel.order


def _describe(operation: str, channel: Channel, calls: Sequence[Call]) -> str:
    if channel.size == 1:
        return operation
    return _in_words(operation, *[(c.table.name, c.trains, c.evaluating) for c in calls])


@functools.lru_cache(maxsize=256)
def _in_words(operation: str, *uses: tuple[str, bool, bool]) -> str:
    modes = {(True, False): "", (False, False): " (no grad)", (False, True): " (evaluation)"}
    tables = {f"{name!r}{modes[trains, evaluating]}" for name, trains, evaluating in uses}
    return f"{operation} of table {', '.join(sorted(tables))}"


def _track_recompute(calls: Sequence[Call]) -> None:
    """Counts lookups that a recompute still owes a backward. Finalize raises if any is left."""
    change = 1 if autograd.will_be_recomputed() else -1 if autograd.in_backward() else 0
    for call in calls if change else ():
        if call.training and not (table := call.table).frozen:
            table.awaiting_recompute = max(table.awaiting_recompute + change, 0)
