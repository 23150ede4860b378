"""Gives the ids of a lookup their slots. Nothing here communicates."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from megatron_dynemb import kernels
from megatron_dynemb.parallel.query import Query, offset_error
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.parallel.working_set import WorkingSet

Sets = dict[ShardedTable, WorkingSet]


def in_message_order(tables: Iterable[ShardedTable]) -> list[ShardedTable]:
    return sorted(dict.fromkeys(tables), key=attrgetter("placement.column"))


def check_offsets(queries: Sequence[Query]) -> None:
    """Raises for the first bad offset."""
    views = [query.table.scratch.view for query in queries]
    if bad := kernels.Features(queries, views).find_bad_offset(views):
        raise offset_error(queries[bad[0]], bad[1])


def claim_slots(
    queries: Sequence[Query],
    sets: Sets,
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
    views, ids = [working_set.view for working_set in sets.values()], dict.fromkeys(sets, 0)
    for query in queries:
        ids[query.table] += query.ids.numel()
    most = 0
    for (table, working_set), count in zip(sets.items(), ids.values(), strict=True):
        slots = working_set.reserve(count)
        if world > 1:
            most += table.with_copies(slots - working_set.view.routed)
    features = kernels.Features(queries, [sets[query.table].view for query in queries])
    lenders = [t.working for t, s in sets.items() if t.working is not s] if borrowing else []
    for lender in lenders:
        lender.settle()
    parents = [table.working.view for table in sets] if lenders else []
    claim = features.claim(views, parents, locating, world, most)
    if claim.bad_offset is not None:
        raise offset_error(queries[claim.bad_offset[0]], claim.bad_offset[1])
    for table, last_slot in zip(sets, claim.borrowed, strict=True) if lenders else ():
        table.working.wait(last_slot)
    return features, claim
