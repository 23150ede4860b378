"""Kernels that fill and read messages. csrc/cpu/kernels.h describes each.

A message has one segment for each of W ranks and T tables, in that order; `counts_WT` gives their
lengths, and `order` lists their slots.
"""

import torch
from torch import Tensor

from megatron_dynemb.kernels.library import SetView, ShardView, empty, native, threads


def new_view(shard: ShardView) -> SetView:
    return native.WorkingSet(shard)


def remap(working_set: SetView) -> None:
    native.remap(working_set)


def borrow(working_set: SetView, parent: SetView) -> int:
    return native.borrow(working_set, parent)


def route_keys(sets: list[SetView], most: int, world: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `counts_WT`, `order` and the keys in that order, of which there are at `most`."""
    counts_WT = empty((world, len(sets)), torch.int64)
    order, keys = empty(most, torch.int32), empty(most, torch.int64)
    native.route_keys(sets, world, counts_WT.data_ptr(), order.data_ptr(), keys.data_ptr())
    return counts_WT, order, keys[: int(counts_WT.sum())]


def route_gradients(
    sets: list[SetView], keep_own: list[bool], most: int, world: int
) -> tuple[Tensor, Tensor]:
    """Returns `counts_WT` and `order`."""
    counts_WT, order = empty((world, len(sets)), torch.int64), empty(most, torch.int32)
    native.route_gradients(sets, keep_own, world, counts_WT.data_ptr(), order.data_ptr())
    return counts_WT, order


def list_gradients(sets: list[SetView]) -> tuple[Tensor, Tensor]:
    """Returns `counts_1T` and `order`."""
    counts_1T = empty((1, len(sets)), torch.int64)
    order = empty(sum(view.size for view in sets), torch.int32)
    native.list_gradients(sets, counts_1T.data_ptr(), order.data_ptr())
    return counts_1T, order


def starts_of(counts_WT: Tensor) -> Tensor:
    """Where each segment starts."""
    return counts_WT.flatten().cumsum(0).view_as(counts_WT) - counts_WT


def locate(sets: list[SetView]) -> list[int]:
    return native.locate(sets, threads())


def initialise(sets: list[SetView], evaluating: bool, buffer: Tensor) -> None:
    native.initialise(sets, evaluating, buffer.data_ptr(), threads())


def serve(
    shards: list[ShardView], evaluating: bool, counts_WT: Tensor, keys: Tensor, rows: Tensor
) -> None:
    world = len(counts_WT)
    native.serve(
        shards, evaluating, world, counts_WT.data_ptr(), keys.data_ptr(), rows.data_ptr(), threads()
    )


def point(
    sets: list[SetView], starts_WT: Tensor, counts_WT: Tensor, order: Tensor, rows: Tensor
) -> None:
    addresses = (tensor.data_ptr() for tensor in (starts_WT, counts_WT, order, rows))
    native.point(sets, len(counts_WT), *addresses)


def gradient_record_bytes(working_set: SetView, columns: int, bfloat16: bool) -> int:
    return native.gradient_record_bytes(working_set, columns, bfloat16)


def pack(
    sets: list[SetView],
    bfloat16: list[bool],
    starts_WT: Tensor,
    counts_WT: Tensor,
    order: Tensor,
    message: Tensor,
) -> None:
    addresses = (tensor.data_ptr() for tensor in (starts_WT, counts_WT, order, message))
    native.pack(sets, bfloat16, len(counts_WT), *addresses, threads())


def merge(sets: list[SetView], bfloat16: list[bool], counts_WT: Tensor, message: Tensor) -> None:
    world = len(counts_WT)
    native.merge(sets, bfloat16, world, counts_WT.data_ptr(), message.data_ptr(), threads())
