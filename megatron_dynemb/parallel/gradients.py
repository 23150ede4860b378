"""Sends gradients to the ranks that own their keys, and sums them there.

Only touched rows travel, each with its key. So one message format serves finalize, `immediate`
exchange, a full working set and replicas, and an owner need not remember who asked for what.
"""

from collections.abc import Iterable, Sequence

from megatron_dynemb import kernels
from megatron_dynemb.errors import table_error
from megatron_dynemb.parallel import recordings
from megatron_dynemb.parallel.buckets import Completion, Slots, pack_buckets
from megatron_dynemb.parallel.channel import Channel
from megatron_dynemb.parallel.groups import by_channel, describe
from megatron_dynemb.parallel.phases import phase
from megatron_dynemb.parallel.sharded_table import ShardedTable

_NEVER_RECOMPUTED = (
    "it was looked up in a recomputed (checkpointed) region that never ran backward, so it got no "
    "gradient. That happens when the region's only inputs are ids. Move the lookup out of the "
    "region, or pass the region a tensor that requires grad. If that forward ran under no_grad on "
    "purpose, call model.eval() before it or zero_grad() after it"
)


def finalize(tables: Sequence[ShardedTable]) -> None:
    """Leaves each key's whole gradient on its owner. Collective over shard and replica groups."""
    start_finalize(tables)()


def start_finalize(tables: Sequence[ShardedTable]) -> Completion:
    """Starts `finalize`, so that other work can overlap it. Call the result to complete it."""
    if not tables:
        return lambda: None
    with phase("exchange", tables[0]):
        for channel, group in by_channel(tables):
            with channel.sharing_errors(describe("finalize", group)):
                for table in group:
                    if table.awaiting_recompute:
                        raise table_error(table.name, _NEVER_RECOMPUTED)
        completions = _start_sending("finalize", tables)

    def complete() -> None:
        with phase("exchange", tables[0]):
            for completion in completions:
                completion()
            for replicas, group in by_channel(tables, "replicas"):
                for message in _messages(group) if replicas.size > 1 else ():
                    _merge_replicas(replicas, message)
        for table in tables:
            table.finalized = True

    return complete


def send_to_owners(operation: str, tables: Sequence[ShardedTable]) -> None:
    """Sends what has accumulated so far, in mid-step. Collective over the shard group."""
    with phase("exchange", tables[0]):
        for completion in _start_sending(operation, tables):
            completion()


def _start_sending(operation: str, tables: Sequence[ShardedTable]) -> list[Completion]:
    completions = []
    for channel, group in by_channel(tables):
        for table in group:
            table.reopen()
        for message in _messages(t for t in group if channel.size > 1 or t.sums is not t.working):
            recordings.send(channel, describe(operation, message), message)
            completions.append(_send(channel, operation, message))
    return completions


def _send(channel: Channel, operation: str, tables: list[ShardedTable]) -> Completion:
    """Sends the tables in one all-to-all, or in buckets; the last is left in flight."""
    what = describe(operation, tables)
    sources = [table.working.view for table in tables]
    with channel.sharing_errors(what):
        keep_own = [table.sums is table.working for table in tables]
        most = sum(table.with_copies(len(table.working)) for table in tables)
        sent_WT, order = kernels.exchange.route_gradients(sources, keep_own, most, channel.size)
    slots = Slots(sources, sent_WT, kernels.exchange.starts_of(sent_WT), order)
    columns = [table.placement.column for table in tables]
    completion: Completion = lambda: None  # noqa: E731
    for bucket in pack_buckets(channel, what, tables, columns, slots, to_owners=True):
        completion()
        completion = bucket.start()
    return completion


def _merge_replicas(replicas: Channel, tables: list[ShardedTable]) -> None:
    """Every replica adds up all replicas' sums in rank order, so all get the same bits."""
    sources = [table.sums.view for table in tables]
    mine_1T, order = kernels.exchange.list_gradients(sources)
    counts_RT = mine_1T.repeat(replicas.size, 1)
    starts_RT = kernels.exchange.starts_of(mine_1T).repeat(replicas.size, 1)
    slots = Slots(sources, counts_RT, starts_RT, order)
    columns = [table.placement.replica_column for table in tables]
    what = describe("finalize across replicas", tables)
    if frozen := [table.name for table in tables if table.frozen]:  # it stops a table's clock
        what += f", with {frozen} frozen"
    # All buckets are packed first, since what arrives is added into the sets that they leave.
    for bucket in list(pack_buckets(replicas, what, tables, columns, slots, to_owners=False)):
        bucket.start()()
    for table in tables:
        table.merged = True


def _messages(tables: Iterable[ShardedTable]) -> list[list[ShardedTable]]:
    """The tables that travel together: those with one bucket size, unless that is 0."""
    together: dict[object, list[ShardedTable]] = {}
    for table in tables:
        bucket_bytes = table.spec.exchange.bucket_bytes
        together.setdefault(table if bucket_bytes == 0 else bucket_bytes, []).append(table)
    return list(together.values())
