"""Kernels of the optimizer step. Each takes the working sets of all tables at once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_dynemb.kernels.library import (
    NULL,
    SetView,
    ShardView,
    address,
    device_of,
    empty,
    native,
    run,
)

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


class KeyCounts(NamedTuple):
    """The keys of one table's step. `KeyCounts` of csrc/common/policies.h describes them."""

    absent: int
    stored: int
    in_host_tier: int
    highest_score: int
    refused: int
    first_refused: int
    admitted_later: int

    @property
    def inserts(self) -> int:
        return self.absent - self.refused


class Admission(NamedTuple):
    """`Admission` of csrc/common/policies.h."""

    owner_grads: SetView
    counts: ShardView
    min_uses: int
    step: int


class Scoring(NamedTuple):
    """`Scoring` of csrc/common/policies.h."""

    owner_grads: SetView
    by_uses: bool
    now: int
    first_new_row: int


class Promotion(NamedTuple):
    """`Promotion` of csrc/common/policies.h."""

    owner_grads: SetView
    period: int
    host_rows: int
    first_rival: int
    rivals: int


def sum_squares(sets: list[SetView]) -> Tensor:
    """Returns float64 on the sets' device, and does not wait."""
    squares_T = empty(len(sets), torch.float64, device := device_of(sets))
    run(device, native.sum_squares, sets, address(squares_T))
    return squares_T


def count_zeros(sets: list[SetView]) -> list[int]:
    return run(device_of(sets), native.count_zeros, sets)


def count_keys(sets: list[SetView], admissions: Mapping[int, Admission]) -> Tensor:
    """Returns each set's `KeyCounts` as a row of int64, on the sets' device.

    It must precede the kernels below. Neither it nor they wait.
    """
    report = empty((len(sets), len(KeyCounts._fields)), torch.int64, device := device_of(sets))
    run(device, native.count_keys, sets, address(report))
    if admissions:
        jobs = [native.Admission(*each) for each in admissions.values()]
        run(device, native.count_admissions, jobs, list(admissions), address(report))
    return report


def pack_row_squares(
    sets: list[SetView], updates: Sequence[Update], starts_TW: Tensor, message: Tensor
) -> None:
    """Writes each slot's squared gradient for every rank whose start is not -1."""
    places = starts_TW.shape[1], address(starts_TW), address(message)
    run(message.device, native.pack_row_squares, sets, _settings(updates), *places)


def mean_row_squares(
    sets: list[SetView], dims: list[int], starts_TW: Tensor, message: Tensor
) -> Sequence[Tensor]:
    """Adds up the parts' squares in rank order, and returns each set's means over `dims`."""
    sizes = [view.size for view in sets]
    means = empty(sum(sizes), torch.float32, message.device)
    places = starts_TW.shape[1], address(starts_TW), address(message), address(means)
    run(message.device, native.mean_row_squares, sets, dims, *places)
    return means.split(sizes)


def admit(admissions: list[Admission], counts: list[KeyCounts]) -> None:
    """Updates the admission counts, and keeps the refused keys from being inserted."""
    jobs = [native.Admission(*each) for each in admissions]
    changes = [each.first_refused for each in counts], [each.admitted_later for each in counts]
    run(admissions[0].owner_grads.device, native.admit, jobs, *changes)


def update(
    sets: list[SetView],
    updates: Sequence[Update],
    inserts: list[int],
    mean_squares: Sequence[Tensor | None],
) -> None:
    """Scales the gradient, inserts new keys and updates touched rows, in one pass."""
    for view, squares in zip(sets, mean_squares, strict=True):
        view.mean_squares = NULL if squares is None else address(squares)
    run(device_of(sets), native.update, sets, _settings(updates), inserts)


def rescore(scorings: list[Scoring]) -> None:
    """Scores the rows that the update has reached through a counted use."""
    jobs = [native.Scoring(*each) for each in scorings]
    run(scorings[0].owner_grads.device, native.rescore, jobs)


def promote(promotions: list[Promotion], counters: list[Tensor | None]) -> None:
    """Swaps hot host rows for cold device rows, and adds the number of swaps to the counters."""
    jobs = [native.Promotion(*each) for each in promotions]
    moves = [NULL if counter is None else address(counter) for counter in counters]
    run(promotions[0].owner_grads.device, native.promote, jobs, moves)


def _settings(updates: Sequence[Update]) -> list[native.Update]:
    return [native.Update(_RULES[each.rule], *each[1:]) for each in updates]
