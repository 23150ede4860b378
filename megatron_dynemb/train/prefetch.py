"""Fetches rows ahead of their lookup, in this step or for the next.

For the next step, keys travel before the update and rows after it, so that no row is stale.
"""

from collections.abc import Sequence

from megatron_dynemb.comm.group import Group, raise_on_all_ranks
from megatron_dynemb.comm.handshake import Handshake, Header
from megatron_dynemb.table.groups import by_group
from megatron_dynemb.table.sharded_table import ShardedTable
from megatron_dynemb.table.step_state import KeyRequest
from megatron_dynemb.train import fetch, owner_pooling
from megatron_dynemb.train.lookup import Lookup, Routing, in_message_order
from megatron_dynemb.train.query import Query, label_of_queries


def start(group: Group, queries: Sequence[Query], *, next_step: bool) -> None:
    """Prefetches for the queries that train and fetch rows. Collective over the shard group."""
    if not (queries := [query for query in queries if query.trains]):
        group.handshake("prefetch of frozen tables")
        return
    operation = "prefetch for the next step" if next_step else "prefetch"
    send = _send_keys_for_next_step if next_step else _prefetch_for_this_step
    label = label_of_queries(operation, group, queries)
    if owner_pooling.wanted_tables(group, queries):
        handshake = owner_pooling.call_for_vote(group, label, queries, joinable=False)
    else:
        handshake = send(group, label, queries)
    if handshake.pooling and (queries := owner_pooling.vote(group, queries, handshake).fetched):
        send(group, label_of_queries(operation, group, queries), queries)


def _prefetch_for_this_step(group: Group, label: str, queries: Sequence[Query]) -> Handshake:
    lookup = Lookup(group, label, queries)
    if not (handshake := lookup.route(joinable=False)).pooling:
        lookup.prefetch()
    return handshake


def _send_keys_for_next_step(group: Group, label: str, queries: Sequence[Query]) -> Handshake:
    sets = {table: table.step.next_step_set for table in in_message_order(q.table for q in queries)}
    with raise_on_all_ranks(label, group, deferred=True):
        routing = Routing(queries, sets, group.size, locating=False)
    handshake, routes = routing.announce(group, label, Header()), routing.result.routes
    if not handshake.pooling and (request := fetch.send_keys(group, sets, routes, handshake)):
        for table in sets:
            table.step.note_next_step_request(request)
    return handshake


def start_next_step(tables: Sequence[ShardedTable]) -> None:
    """Starts sending the updated rows of the keys that were sent early. Collective if any were.

    A request is answered as a whole. If it has a table that another optimizer steps, its rows
    would be stale, so nothing is sent and the lookups fetch for themselves.
    """
    routed = [t for t in tables if t.step.next_step_requests or len(t.step.next_step_set)]
    for group, members in by_group(routed):
        holders: dict[KeyRequest, list[ShardedTable]] = {}
        for table in members:
            for request in table.step.next_step_requests:
                holders.setdefault(request, []).append(table)
        if all(len(stepped) == len(r.table_indices) for r, stepped in holders.items()):
            _answer(group, members, holders)
        for table in members:
            table.step.forget_next_step()


def _answer(
    group: Group, tables: list[ShardedTable], requests: dict[KeyRequest, list[ShardedTable]]
) -> None:
    # Distinct keys enter an empty set in order, so they get the slots that the requests name.
    sets = {table: table.step.working_set for table in tables}
    early = [table.step.next_step_set for table in tables]
    queries = [Query(t, s.keys[: s.view.routed]) for t, s in zip(tables, early, strict=True)]
    dedup = Routing(queries, sets).read()
    with fetch.in_background(list(sets.values()), group.size, list(requests)):
        for table, working_set in sets.items():
            working_set.mark_routed(len(working_set))
            table.counters.add_distinct_ids(len(working_set))
        for request, its_tables in requests.items():
            its_sets = {table: sets[table] for table in in_message_order(its_tables)}
            fetch.exchange_rows(group, its_sets, request, background=True)
        fetch.copy_local_rows(list(sets.values()), dedup.copies)
