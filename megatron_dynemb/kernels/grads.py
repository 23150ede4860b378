"""Kernels that fill and read the messages of the gradient exchange."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.kernels.library import SetView, address, device_of, empty, native, run


class SortedSlots(NamedTuple):
    """Slots in the order of a message. Both tensors are on the device, which is not waited for."""

    order: Tensor
    report: Tensor
    """How many there are in all, and then the flat `counts_WT`."""


def route(sets: list[SetView], keep_own: list[bool], max_slots: int, world: int) -> SortedSlots:
    """Sorts the touched slots by owner."""
    order, report = result = _room_for(sets, max_slots, world)
    run(
        order.device, native.route_gradients, sets, keep_own, world, address(report), address(order)
    )
    return result


def deal(sets: list[SetView], replicas: int) -> SortedSlots:
    """Sorts the touched slots by the replica that sums their key."""
    order, report = result = _room_for(sets, sum(view.size for view in sets), replicas)
    run(order.device, native.list_gradients, sets, replicas, address(report), address(order))
    return result


def _room_for(sets: list[SetView], max_slots: int, world: int) -> SortedSlots:
    device = device_of(sets)
    report = empty(1 + world * len(sets), torch.int64, device)
    return SortedSlots(empty(max_slots, torch.int32, device), report)


def record_bytes(working_set: SetView, columns: int, bfloat16: bool) -> int:
    """The size of one key's entry in a message."""
    return native.gradient_record_bytes(working_set, columns, bfloat16)


def pack(
    sets: list[SetView],
    bfloat16: list[bool],
    starts_WT: Tensor,
    counts_WT: Tensor,
    order: Tensor,
    message: Tensor,
) -> None:
    """Moves gradients into the message. Each segment takes a run of `order`, from its start."""
    segments = len(counts_WT), address(starts_WT), address(counts_WT), address(order)
    run(message.device, native.pack_gradients, sets, bfloat16, *segments, address(message))


def merge(sets: list[SetView], bfloat16: list[bool], counts_WT: Tensor, message: Tensor) -> None:
    """Adds a message's gradients to the sets by key, in rank order."""
    segments = len(counts_WT), address(counts_WT)
    run(message.device, native.merge_gradients, sets, bfloat16, *segments, address(message))
