"""All-gather and reduce-scatter of many tensors, in buckets, for ranks with uneven rows.

Both are all-to-alls of exact sizes, since gloo has no uneven all-gather and padding to the largest
rank would send what nobody needs. Every rank must pass the same layouts.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_dynemb.comm.group import Group

Layout = Sequence[int]
"""Of a tensor that is cut along its first dimension: the rows of each rank's block."""


def all_gather(
    group: Group,
    blocks: Sequence[Tensor],
    layouts: Sequence[Layout],
    scale: float = 1.0,
    bucket_bytes: int | None = None,
) -> list[Tensor]:
    """Each rank gets all ranks' blocks, joined and scaled."""
    outgoing = [[block] * group.size for block in blocks]
    received = _exchange(group, outgoing, layouts, layouts, bucket_bytes)
    return [_scaled(torch.cat(parts), scale) for parts in received]


def reduce_scatter(
    group: Group,
    wholes: Sequence[Tensor],
    layouts: Sequence[Layout],
    scale: float = 1.0,
    bucket_bytes: int | None = None,
) -> list[Tensor]:
    """Each rank gets its block of the ranks' sum, scaled."""
    outgoing = [whole.split(list(rows)) for whole, rows in zip(wholes, layouts, strict=True)]
    incoming = [[rows[group.rank]] * group.size for rows in layouts]
    sums = []
    for first, *others in _exchange(group, outgoing, incoming, layouts, bucket_bytes):
        narrow = first.dtype in (torch.bfloat16, torch.float16)
        total = first.to(torch.float32 if narrow else first.dtype, copy=True)
        for part in others:  # in rank order, so that a run can be repeated
            total += part
        sums.append(_scaled(total, scale).to(first.dtype))
    return sums


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    return tensor if scale == 1 else tensor.mul_(scale)


def _exchange(
    group: Group,
    outgoing: Sequence[Sequence[Tensor]],
    incoming: Sequence[Sequence[int]],
    layouts: Sequence[Layout],
    bucket_bytes: int | None,
) -> list[list[Tensor]]:
    """Sends outgoing[i][r] to rank r, and gets incoming[i][r] rows from it."""
    shapes = [parts[0].shape[1:] for parts in outgoing]
    widths = [math.prod(shape) for shape in shapes]
    ranks, transfers = range(group.size), []
    received: list[list[Tensor]] = [[] for _ in outgoing]
    sizes = [sum(rows) * width for rows, width in zip(layouts, widths, strict=True)]
    for bucket in buckets([parts[0].dtype for parts in outgoing], sizes, bucket_bytes):
        message = torch.cat([outgoing[i][rank].reshape(-1) for rank in ranks for i in bucket])
        send_counts = [sum(outgoing[i][rank].numel() for i in bucket) for rank in ranks]
        recv_counts = [sum(incoming[i][rank] * widths[i] for i in bucket) for rank in ranks]
        transfer = group.all_to_all_single(message, send_counts, recv_counts, async_op=True)
        transfers.append((bucket, transfer))
    for bucket, transfer in transfers:
        order = [(i, incoming[i][rank]) for rank in ranks for i in bucket]
        pieces = transfer.wait().split([rows * widths[i] for i, rows in order])
        for (i, rows), piece in zip(order, pieces, strict=True):
            received[i].append(piece.view(rows, *shapes[i]))
    return received


def buckets(dtypes: list[torch.dtype], sizes: list[int], limit: int | None) -> Iterator[list[int]]:
    """Groups tensors of one type, in order, up to `limit` bytes a bucket. It never cuts one."""
    for dtype in dict.fromkeys(dtypes):
        bucket: list[int] = []
        used = 0
        for i in (i for i, each in enumerate(dtypes) if each == dtype):
            used += sizes[i] * dtype.itemsize
            if bucket and limit is not None and (used > limit or limit == 0):
                yield bucket
                bucket, used = [], sizes[i] * dtype.itemsize
            bucket.append(i)
        yield bucket
