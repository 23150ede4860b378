"""Kernels that fill and read the messages of the gradient exchange."""

import torch
from torch import Tensor

from megatron_dynemb.kernels.library import HOST, SetView, address, device_of, empty, native, run


def route(
    sets: list[SetView], keep_own: list[bool], max_slots: int, world: int
) -> tuple[Tensor, Tensor]:
    """Sorts the touched slots by owner. Returns `counts_WT`, and the slots in that order."""
    device, counts_WT = device_of(sets), empty((world, len(sets)), torch.int64, HOST)
    order = empty(max_slots, torch.int32, device)
    run(device, native.route_gradients, sets, keep_own, world, address(counts_WT), address(order))
    return counts_WT, order


def list_touched(sets: list[SetView]) -> tuple[Tensor, Tensor]:
    """Returns `counts_1T`, and all touched slots."""
    device, counts_1T = device_of(sets), empty((1, len(sets)), torch.int64, HOST)
    order = empty(sum(view.size for view in sets), torch.int32, device)
    run(device, native.list_gradients, sets, address(counts_1T), address(order))
    return counts_1T, order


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
