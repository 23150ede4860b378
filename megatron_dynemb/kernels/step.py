"""Kernels of the optimizer step. Each takes the working sets of all tables at once."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from megatron_dynemb.kernels.library import SetView, device_of, native, run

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


def sum_squares(sets: list[SetView]) -> list[float]:
    return run(device_of(sets), "sum_squares", sets)


def count_zeros(sets: list[SetView]) -> list[int]:
    return run(device_of(sets), "count_zeros", sets)


def count_keys(sets: list[SetView]) -> tuple[list[int], list[int]]:
    """How many keys with a counted use each shard lacks, and has. It must precede `update`."""
    return run(device_of(sets), "count_keys", sets)


def update(
    sets: list[SetView], updates: Sequence[Update], mean_squares: Sequence[Tensor | None]
) -> None:
    """Scales the gradient, inserts new keys and updates touched rows, in one pass."""
    settings = [native.Update(_RULES[rule], *numbers) for rule, *numbers in updates]
    for view, squares in zip(sets, mean_squares, strict=True):
        view.mean_squares = 0 if squares is None else squares.data_ptr()
    run(device_of(sets), "update", sets, settings)
