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
    sets = {query.table: query.table.scratch for query in queries}
    features, _ = _features_of(queries, sets)
    if bad := features.find_bad_offset([s.view for s in sets.values()]):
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
    features, ids = _features_of(queries, sets)
    views, most = [], 0
    for table, working_set in sets.items():
        working_set.reserve(ids[table])
        views.append(view := working_set.view)
        if world > 1:
            most += table.with_copies(view.size + ids[table] - view.routed)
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


def _features_of(
    queries: Sequence[Query], sets: Sets
) -> tuple[kernels.Features, dict[ShardedTable, int]]:
    """Also counts each table's ids."""
    features, ids = kernels.Features(), dict.fromkeys(sets, 0)
    for q in queries:
        ids[q.table] += q.ids.numel()
        features.add(
            sets[q.table].view,
            q.ids,
            q.pooling,
            q.offsets,
            q.num_bags,
            q.weights,
            q.padding,
            q.counted,
            q.scores,
        )
    return features, ids
