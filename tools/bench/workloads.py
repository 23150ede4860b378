"""The benchmark's inputs: Zipf-distributed ids over shuffled rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MICROBATCHES = 8
ZIPF_EXPONENT = 1.05


@dataclass(frozen=True, kw_only=True)
class Workload:
    tables: int
    rows: int
    dim: int
    bags: int
    """For each table in a microbatch."""
    longest_bag: int | None
    """Bags have from 1 to this many ids. None means single ids that are not pooled."""
    microbatches: int = MICROBATCHES
    spacing: int = 1
    """A table stores this many times `rows`, and the ids are spread evenly among them."""
    new_keys: int = 0
    """Unless 0, one in this many of a step's keys is neither stored nor of an earlier step."""

    @property
    def stored_rows(self) -> int:
        return self.rows * self.spacing


WORKLOADS = {
    "SEQ": Workload(tables=1, rows=2_000_000, dim=128, bags=16_384, longest_bag=None),
    "POOL": Workload(tables=8, rows=250_000, dim=64, bags=1024, longest_bag=15),
    "MANY": Workload(tables=100, rows=20_000, dim=16, bags=256, longest_bag=3),
}


class Feature(NamedTuple):
    rows: Tensor
    offsets: Tensor  # one more than there are bags


Microbatch = list[Feature]  # one for each table
Step = list[Microbatch]


def keys_of(rows: Tensor) -> Tensor:
    """Row numbers scattered over int64. The factor is odd, so no two share a key."""
    return rows * 0x2545F4914F6CDD1D


class Sampler:
    """Ranks agree on which rows are popular, and draw different ids."""

    def __init__(self, workload: Workload, rank: int = 0) -> None:
        self._workload, self._steps = workload, 0
        self._generator = torch.Generator().manual_seed(0)
        weights = torch.arange(1, workload.rows + 1, dtype=torch.float64) ** -ZIPF_EXPONENT
        self._cdf = (weights / weights.sum()).cumsum(0)[:-1]
        self._shuffles = [
            torch.randperm(workload.rows, generator=self._generator) for _ in range(workload.tables)
        ]
        if rank:
            self._generator.manual_seed(rank)

    def step(self) -> Step:
        self._steps += 1
        microbatches = range(self._workload.microbatches)
        return [[self._feature(s) for s in self._shuffles] for _ in microbatches]

    def _feature(self, shuffle: Tensor) -> Feature:
        longest, bags = self._workload.longest_bag or 1, self._workload.bags
        lengths = torch.randint(1, longest + 1, (bags,), generator=self._generator)
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        draws = torch.rand(int(offsets[-1]), dtype=torch.float64, generator=self._generator)
        rows = shuffle[torch.searchsorted(self._cdf, draws)] * self._workload.spacing
        if self._workload.new_keys:
            is_new = (rows + self._steps) % self._workload.new_keys == 0
            rows += is_new * self._steps * self._workload.stored_rows
        return Feature(rows, offsets)

    def upstream_gradients(self) -> list[Tensor]:
        """Positive, so that no sum cancels and the sides' rows can be compared closely."""
        shape = self._workload.bags, self._workload.dim
        return [torch.rand(shape, generator=self._generator) + 0.1 for _ in self._shuffles]
