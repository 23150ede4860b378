"""Sends gradients to the ranks that own their keys, and sums them there.

Only touched rows travel, each with its key. So one message format serves finalize, `immediate`
exchange, a full working set and tied stages, and an owner need not remember who asked for what.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.errors import table_error
from megatron_dynemb.parallel.channel import Channel, Header
from megatron_dynemb.parallel.phases import phase
from megatron_dynemb.parallel.sharded_table import ShardedTable, by_channel, describe
from megatron_dynemb.store import allocate

Completion = Callable[[], None]

_NEVER_RECOMPUTED = (
    "it was looked up in a recomputed (checkpointed) region that never ran backward, so it got no "
    "gradient. That happens when the region's only inputs are ids. Move the lookup out of the "
    "region, or pass the region a tensor that requires grad. If this was evaluation, call "
    "model.eval() first"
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
            for replicas, group in by_channel(tables, replicas=True):
                if replicas.size > 1:
                    _merge_replicas(replicas, group)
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
        together: dict[object, list[ShardedTable]] = {}
        for table in group:
            table.reopen()
            if channel.size > 1 or table.sums is not table.working:
                bucket_bytes = table.spec.exchange.bucket_bytes
                together.setdefault(table if bucket_bytes == 0 else bucket_bytes, []).append(table)
        completions += [_send(channel, operation, message) for message in together.values()]
    return completions


def _send(channel: Channel, operation: str, tables: list[ShardedTable]) -> Completion:
    """Sends the tables in one all-to-all, or in buckets; the last is left in flight."""
    what = describe(operation, tables)
    sources = [table.working.view for table in tables]
    narrow = [table.spec.exchange.dtype == torch.bfloat16 for table in tables]
    with channel.sharing_errors(what):
        keep = [channel.rank if table.sums is table.working else -1 for table in tables]
        sent_WT, order = kernels.exchange.route_gradients(sources, keep, channel.size)
    record_T = _record_bytes(tables, narrow)
    columns = [table.placement.column for table in tables]
    agreed = channel.agree(what, columns, sent_WT, Header(volume=int((sent_WT * record_T).sum())))
    remote_T = (sent_WT.sum(0) - sent_WT[channel.rank]) * record_T
    for table, sent_bytes in zip(tables, remote_T.tolist(), strict=True):
        table.counters.bytes_sent += sent_bytes
    starts_WT = _starts(sent_WT)

    def send_bucket(begin: int, end: int, buckets: int) -> Completion:
        """Each bucket takes the same share of every segment, which both ends can work out."""
        skipped_WT = sent_WT * begin // buckets
        out_WT = sent_WT * end // buckets - skipped_WT
        in_WT = agreed.counts_WT * end // buckets - agreed.counts_WT * begin // buckets
        sent, expected = ((counts * record_T).sum(1).tolist() for counts in (out_WT, in_WT))
        message = allocate(sum(sent), torch.uint8)
        kernels.exchange.pack(sources, narrow, starts_WT + skipped_WT, out_WT, order, message)
        transfer = channel.all_to_all(message, sent, expected, asynchronous=True)
        return lambda: _add(tables, narrow, in_WT, transfer.wait())

    bucket_bytes = tables[0].spec.exchange.bucket_bytes
    buckets = -(-agreed.volume // max(bucket_bytes, int(record_T.max()))) if bucket_bytes else 1
    completion: Completion = lambda: None  # noqa: E731
    for begin, end in pairwise(range(buckets + 1) if agreed.volume else ()):
        completion()
        completion = send_bucket(begin, end, buckets)
    return completion


def _merge_replicas(replicas: Channel, tables: list[ShardedTable]) -> None:
    """Every replica adds up all replicas' sums in rank order, so all get the same bits."""
    sources = [table.sums.view for table in tables]
    narrow = [False] * len(tables)
    record_T = _record_bytes(tables, narrow)
    mine_1T, order = kernels.exchange.route_gradients(sources, [-1] * len(tables), 1)
    columns = [table.placement.replica_column for table in tables]
    what = describe("finalize across stages", tables)
    all_RT = replicas.agree(what, columns, mine_1T.repeat(replicas.size, 1)).counts_WT
    sizes = (all_RT * record_T).sum(1).tolist()
    message = allocate(sizes[replicas.rank], torch.uint8)
    kernels.exchange.pack(sources, narrow, _starts(mine_1T), mine_1T, order, message)
    copies = message.repeat(replicas.size)
    received = replicas.all_to_all(copies, [len(message)] * replicas.size, sizes).received
    _add(tables, narrow, all_RT, received)
    for table, sent_bytes in zip(tables, (mine_1T[0] * record_T).tolist(), strict=True):
        table.counters.bytes_sent += sent_bytes * (replicas.size - 1)
        table.merged = True


def _add(
    tables: list[ShardedTable], narrow: list[bool], counts_WT: Tensor, message: Tensor
) -> None:
    for table, count in zip(tables, counts_WT.sum(0).tolist(), strict=True):
        table.sums.reserve_gradients(count)
    kernels.exchange.merge([table.sums.view for table in tables], narrow, counts_WT, message)


def _record_bytes(tables: list[ShardedTable], narrow: list[bool]) -> Tensor:
    sizes = map(kernels.exchange.gradient_record_bytes, (t.sums.view for t in tables), narrow)
    return torch.tensor(list(sizes), device="cpu")


def _starts(counts_WT: Tensor) -> Tensor:
    return counts_WT.flatten().cumsum(0).view_as(counts_WT) - counts_WT
