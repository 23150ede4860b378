"""Prefetching across a step: keys are routed before the update, and rows are read after it."""

from collections.abc import Sequence

from megatron_dynemb.parallel import fetch, streams
from megatron_dynemb.parallel.channel import Channel, Header
from megatron_dynemb.parallel.groups import by_channel
from megatron_dynemb.parallel.query import Query
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.parallel.slots import claim_slots, in_message_order


def route_for_next_step(channel: Channel, what: str, queries: Sequence[Query]) -> None:
    """Sends the keys to their owners now. Collective over the shard group."""
    sets = {table: table.upcoming for table in in_message_order(q.table for q in queries)}
    with channel.sharing_errors(what):
        _, claim = claim_slots(queries, sets, channel.size, locating=False)
    if request := fetch.request_rows(channel, what, sets, claim.routes, Header()):
        for table in sets:
            table.early_requests.append(request)


def start_next_step(tables: Sequence[ShardedTable]) -> None:
    """Starts sending the updated rows of keys that were routed early. Collective if there are any.

    A request is answered as a whole. If it has a table that another optimizer steps, its rows
    would be stale, so nothing is sent and the lookups fetch for themselves.
    """
    routed = [table for table in tables if table.early_requests or len(table.upcoming)]
    for channel, group in by_channel(routed):
        requests = list(dict.fromkeys(r for table in group for r in table.early_requests))
        stepped = set(group)
        if all(t in stepped and r in t.early_requests for r in requests for t in r.tables):
            _answer(channel, group, requests)
        for table in group:
            table.upcoming.clear()
            table.early_requests = []


def _answer(channel: Channel, tables: list[ShardedTable], requests: list[fetch.Request]) -> None:
    # Distinct keys enter an empty set in order, so they get the slots that the requests name.
    sets = {table: table.working for table in tables}
    queries = [Query(table, table.upcoming.keys[: table.upcoming.view.routed]) for table in tables]
    _, claim = claim_slots(queries, sets)
    with streams.filling_aside(list(sets.values()), channel.size, requests):
        for table in tables:
            table.working.view.routed = len(table.working)
            table.counters.distinct_ids += len(table.working)
        for request in requests:
            fetch.receive_rows(request, sets, asynchronous=True)
        fetch.copy_own_rows(list(sets.values()), claim.copies)
