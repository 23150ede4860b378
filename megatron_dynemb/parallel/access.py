"""Reading and writing a table by key, outside training.

Every function is collective over the shard group, and those that change rows over the replicas
too. Ranks may pass different keys.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_dynemb.parallel import averaging, bounds, columns
from megatron_dynemb.parallel.groups import describe, on_all_ranks
from megatron_dynemb.parallel.lookup import Lookup
from megatron_dynemb.parallel.query import Query
from megatron_dynemb.parallel.saved_table import Records
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.store import allocate


class Route:
    """Carries tensors with one item per key to the keys' owners, or to `owners_N`, and back."""

    def __init__(
        self, table: ShardedTable, what: str, keys_N: Tensor, owners_N: Tensor | None = None
    ) -> None:
        self._channel = channel = table.placement.channel
        if channel.size > 1:
            if owners_N is None:
                owners_N = table.placement.spread.owners(keys_N)
            self._order = owners_N.argsort(stable=True)
            sent_W1 = owners_N.bincount(minlength=channel.size)[:, None].cpu()
            agreed = channel.agree(what, [table.placement.column], sent_W1)
            self._sent, self._got = sent_W1[:, 0].tolist(), agreed.counts_WT[:, 0].tolist()

    def to_owners(self, items: Tensor) -> Tensor:
        """Items arrive in the order of their senders' ranks."""
        if self._channel.size == 1:
            return items
        return self._channel.all_to_all(items[self._order], self._sent, self._got).received

    def back(self, answers: Tensor) -> Tensor:
        if self._channel.size == 1:
            return answers
        received = self._channel.all_to_all(answers, self._got, self._sent).received
        return torch.empty_like(received).index_copy_(0, self._order, received)


def to_holders(table: ShardedTable, what: str, section: str, records: Records) -> Records:
    """Carries whole records to the ranks that hold them, or their columns. Lowest rank first."""
    if table.placement.spread.by_columns:
        return columns.scatter(table, what, section, records)
    route = Route(table, what, records["keys"])
    return {name: route.to_owners(records[name]) for name in sorted(records)}


def read(table: ShardedTable, keys_N: Tensor, *, evaluating: bool) -> Tensor:
    rows_ND = allocate((len(keys_N), table.dim), torch.float32, table.device)
    query = Query(table, keys_N, evaluating=evaluating and table.spec.missing == "zeros")
    what = describe("read in evaluation" if query.evaluating else "read", [table])
    # A set of its own, so that one large read leaves no large scratch set behind.
    Lookup(table.placement.channel, what, [query], keep_rows=True).pool([rows_ND])
    return rows_ND


def contains(table: ShardedTable, keys_N: Tensor) -> Tensor:
    route = Route(table, describe("contains", [table]), keys_N)
    return route.back(table.shard.find(route.to_owners(keys_N)) >= 0)


def scores(table: ShardedTable, keys_N: Tensor) -> Tensor:
    route = Route(table, describe("scores", [table]), keys_N)
    return route.back(bounds.scores_of(table.shard, table.shard.find(route.to_owners(keys_N))))


def write(table: ShardedTable, check: Callable[[], Records]) -> None:
    """`check` gives the keys, their weights and perhaps their scores, or raises."""
    what = describe("write", [table])
    records = _gather_change(table, what, check)
    table.end_working_set()  # before reserving, which may move rows that slots point at
    on_all_holders(table, what, lambda: table.shard.reserve_for(records["keys"]))
    before = len(table.shard)
    if len(records["keys"]):
        table.shard.put(records, table.first_score)
    table.key_counters.inserts += len(table.shard) - before
    if table.candidates is not None:
        table.candidates.erase(records["keys"])
    bounds.enforce([table])


def erase(table: ShardedTable, check: Callable[[], Records]) -> None:
    """`check` gives the keys, or raises."""
    keys_N = _gather_change(table, describe("erase", [table]), check)["keys"]
    table.end_working_set()
    table.shard.erase(keys_N)
    if table.candidates is not None:
        table.candidates.erase(keys_N)


def _gather_change(table: ShardedTable, what: str, check: Callable[[], Records]) -> Records:
    """What all ranks have passed for the keys that this one holds, lowest rank first."""
    records: Records = {}

    def prepare() -> None:
        records.update(check())
        table.check_no_gradient("its rows cannot change while it has a gradient")

    on_all_holders(table, what, prepare)
    what += " with scores" * ("scores" in records)
    averaging.sync_now([table])
    held = to_holders(table, what, "rows", records)
    for copies in (table.placement.peers, table.placement.replicas):
        if copies.size > 1:
            held = {name: torch.cat(copies.gather(what, held[name])) for name in sorted(held)}
    return held


def on_all_holders(table: ShardedTable, what: str, action: Callable[[], None]) -> None:
    """`on_all_ranks`, for one table."""
    on_all_ranks(what, [table], lambda _: action())
