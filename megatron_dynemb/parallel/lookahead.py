"""Prefetching across a step: keys are routed before the update, and rows are read after it."""

from collections.abc import Sequence

from megatron_dynemb.parallel import fetch
from megatron_dynemb.parallel.channel import Channel, Header
from megatron_dynemb.parallel.lookup import Query, assign_slots
from megatron_dynemb.parallel.sharded_table import ShardedTable, by_channel


def route_for_next_step(channel: Channel, what: str, queries: Sequence[Query]) -> None:
    """Sends the keys to their owners now. Collective over the shard group."""
    sets = {query.table: query.table.upcoming for query in queries}
    with channel.sharing_errors(what):
        assign_slots(queries, sets)
    if request := fetch.request_rows(channel, what, sets, Header()):
        for table in sets:
            table.early_requests.append(request)


def start_next_step(tables: Sequence[ShardedTable]) -> None:
    """Starts sending the updated rows of keys that were routed early. Collective if there are any.

    A request is answered as a whole. If it has a table that another optimizer steps, its rows
    would be stale, so nothing is sent and the lookups fetch for themselves.
    """
    routed = [table for table in tables if table.early_requests or len(table.upcoming)]
    for _, group in by_channel(routed):
        requests = list(dict.fromkeys(r for table in group for r in table.early_requests))
        stepped = set(group)
        if all(t in stepped and r in t.early_requests for r in requests for t in r.tables):
            _answer(group, requests)
        for table in group:
            table.upcoming.clear()
            table.early_requests = []


def _answer(tables: list[ShardedTable], requests: list[fetch.Request]) -> None:
    # Distinct keys enter an empty set in order, so they get the slots that the requests name.
    sets = {table: table.working for table in tables}
    assign_slots([Query(t, t.upcoming.keys[: t.upcoming.view.routed]) for t in tables], sets)
    for table in tables:
        table.working.view.routed = len(table.working)
        table.counters.distinct_ids += len(table.working)
    for request in requests:
        fetch.receive_rows(request, sets, asynchronous=True)
    fetch.locate_own_rows(list(sets.values()))
