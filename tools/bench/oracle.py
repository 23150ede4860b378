"""What training must make of a sample of the rows, in plain torch and float64.

The upstream gradient is fixed, so a row's course depends on its own ids alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tools.bench.sides import LR
from tools.bench.workloads import Step

ONE_ROW_IN = 7  # a prime, so that it has no factor in common with a workload's spacing
TOLERANCE = 1e-4
"""Of a row's size. The most popular row's gradient is a float32 sum of up to 120,000 terms."""


class Feed(NamedTuple):
    """What one rank trains on."""

    steps: list[Step]
    upstream: list[Tensor]


def watched_rows(feeds: Sequence[Feed], table: int) -> Tensor:
    """The sample of the row numbers that any step uses, sorted."""
    used = (microbatch[table].rows for feed in feeds for step in feed.steps for microbatch in step)
    return torch.cat([rows[rows % ONE_ROW_IN == 0] for rows in used]).unique()


def train(feeds: Sequence[Feed], table: int, watched: Tensor, first: Tensor, rule: str) -> Tensor:
    """The watched rows after all steps, from their `first` values."""
    weights = first.double()
    means, squares = torch.zeros_like(weights), torch.zeros_like(weights)
    for step in range(len(feeds[0].steps)):
        rows, grad = _gradient(feeds, table, step)
        at = torch.searchsorted(watched, rows)
        if rule == "Adam":
            means[at] = 0.9 * means[at] + 0.1 * grad
            squares[at] = 0.999 * squares[at] + 0.001 * grad.square()
            mean, square = (
                means[at] / (1 - 0.9 ** (step + 1)),
                squares[at] / (1 - 0.999 ** (step + 1)),
            )
            weights[at] -= LR * mean / (square.sqrt() + 1e-8)
        elif rule == "SGD":
            weights[at] -= LR * grad
        else:
            squares[at] += grad.square().mean(1, keepdim=True)
            weights[at] -= LR * grad / (squares[at].sqrt() + 1e-10)
    return weights


def largest_error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _gradient(feeds: Sequence[Feed], table: int, step: int) -> tuple[Tensor, Tensor]:
    """The watched rows that a step touches, and their gradients, averaged over the ranks."""
    ids, terms = [], []
    for feed in feeds:
        for microbatch in feed.steps[step]:
            rows, offsets = microbatch[table]
            kept = rows % ONE_ROW_IN == 0
            ids.append(rows[kept])
            terms.append(feed.upstream[table][torch.repeat_interleave(offsets.diff())[kept]])
    touched, inverse = torch.cat(ids).unique(return_inverse=True)
    sums = torch.zeros((len(touched), terms[0].shape[1]), dtype=torch.float64)
    return touched, sums.index_add_(0, inverse, torch.cat(terms).double()) / len(feeds)
