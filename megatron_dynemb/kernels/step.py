"""Kernels of the optimizer step. Each takes the working sets of all tables at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.kernels.library import NULL, SetView, address, device_of, empty, native, run

_RULES = {rule.name: rule for rule in native.Rule}


class Update(NamedTuple):
    """One table's settings for one step."""

    rule: str
    time: int
    grad_scale: float
    lr: float
    weight_decay: float
    eps: float
    beta1: float
    beta2: float
    step: int


def sum_squares(sets: list[SetView]) -> Tensor:
    """Returns float64 on the sets' device, and does not wait."""
    squares_T = empty(len(sets), torch.float64, device := device_of(sets))
    run(device, native.sum_squares, sets, address(squares_T))
    return squares_T


def count_zeros(sets: list[SetView]) -> list[int]:
    return run(device_of(sets), native.count_zeros, sets)


def count_keys(sets: list[SetView]) -> tuple[list[int], list[int]]:
    """How many keys with a counted use each shard lacks, and has. It must precede `update`."""
    return run(device_of(sets), native.count_keys, sets)


def update(
    sets: list[SetView], updates: Sequence[Update], mean_squares: Sequence[Tensor | None]
) -> None:
    """Scales the gradient, inserts new keys and updates touched rows, in one pass."""
    settings = [native.Update(_RULES[each.rule], *each[1:]) for each in updates]
    for view, squares in zip(sets, mean_squares, strict=True):
        view.mean_squares = NULL if squares is None else address(squares)
    run(device_of(sets), native.update, sets, settings)
