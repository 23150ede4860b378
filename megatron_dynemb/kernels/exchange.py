"""Kernels that fill and read messages. csrc/cpu/kernels.h describes each.

A message has one segment for each of W ranks and T tables, in that order; `counts_WT` gives their
lengths, and `order` lists their slots.
"""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from megatron_dynemb.kernels.library import HOST, SetView, ShardView, device_of, empty, native, run

Counts = TypeVar("Counts", Tensor, np.ndarray)


def remap(working_set: SetView) -> None:
    run(working_set.device, "remap", working_set)


def route_gradients(
    sets: list[SetView], keep_own: list[bool], most: int, world: int
) -> tuple[Tensor, Tensor]:
    """Returns `counts_WT` and `order`, which has room for `most` slots."""
    device = device_of(sets)
    counts_WT, order = (
        empty((world, len(sets)), torch.int64, HOST),
        empty(most, torch.int32, device),
    )
    run(device, "route_gradients", sets, keep_own, world, counts_WT.data_ptr(), order.data_ptr())
    return counts_WT, order


def list_gradients(sets: list[SetView]) -> tuple[Tensor, Tensor]:
    """Returns `counts_1T` and `order`."""
    device, counts_1T = device_of(sets), empty((1, len(sets)), torch.int64, HOST)
    order = empty(sum(view.size for view in sets), torch.int32, device)
    run(device, "list_gradients", sets, counts_1T.data_ptr(), order.data_ptr())
    return counts_1T, order


def starts_of(counts_WT: Counts) -> Counts:
    """Where each segment starts."""
    return counts_WT.reshape(-1).cumsum(0).reshape(counts_WT.shape) - counts_WT


def initialise(sets: list[SetView], copies: list[int], evaluating: bool, buffer: Tensor) -> None:
    run(buffer.device, "initialise", sets, copies, evaluating, buffer.data_ptr())


def serve(
    shards: list[ShardView], evaluating: bool, counts_WT: Tensor, keys: Tensor, rows: Tensor
) -> None:
    addresses = (tensor.data_ptr() for tensor in (counts_WT, keys, rows))
    run(device_of(shards), "serve", shards, evaluating, counts_WT.shape[0], *addresses)


def point(
    sets: list[SetView], starts_WT: Tensor, counts_WT: Tensor, order: Tensor, rows: Tensor
) -> None:
    addresses = (tensor.data_ptr() for tensor in (starts_WT, counts_WT, order, rows))
    run(rows.device, "point", sets, counts_WT.shape[0], *addresses)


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
    run(message.device, "pack", sets, bfloat16, counts_WT.shape[0], *addresses)


def merge(sets: list[SetView], bfloat16: list[bool], counts_WT: Tensor, message: Tensor) -> None:
    world = counts_WT.shape[0]
    run(message.device, "merge", sets, bfloat16, world, counts_WT.data_ptr(), message.data_ptr())
