"""A side that only copies each phase's bytes, within the GPU and between it and the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tools.bench.copies import bytes_of
from tools.bench.sides import Phases
from tools.bench.workloads import Step, Workload


def share_missed(steps: Sequence[Step], device_rows: int) -> float:
    """Of a step's distinct rows in the first table, by the best cache that never changes."""
    used = [torch.cat([microbatch[0].rows for microbatch in step]).unique() for step in steps]
    uses = torch.cat(used).unique(return_counts=True)[1].sort(descending=True).values
    return float(uses[device_rows:].sum() / uses.sum())


class Copies:
    """Every step moves the bytes of `sample`.

    `missed` is the share of its rows that are in host memory. Their weights come over in forward.
    In the update their state comes over, and both go back.
    """

    def __init__(
        self,
        workload: Workload,
        upstream: list[Tensor],
        sample: Step,
        state_rows: int,
        missed: float,
    ) -> None:
        self._moved = [each[:2] for each in bytes_of(workload, upstream, sample, state_rows)]
        rows = int(missed * dict(self._moved)["update"] / (3 + 2 * state_rows))
        forward = rows // workload.microbatches
        self._from_host = {"forward": forward, "update": state_rows * rows}
        self._to_host = {"update": (1 + state_rows) * rows}
        size = max(*(moved // 2 for _, moved in self._moved), self._to_host["update"])
        self._source, self._target = upstream[0].new_ones((2, size), dtype=torch.uint8)
        self._host = torch.zeros(self._to_host["update"], dtype=torch.uint8, pin_memory=True)

    def prepare(self, step: Step) -> Phases:
        for name, moved in self._moved:
            self._target[: moved // 2].copy_(self._source[: moved // 2])  # it reads and writes
            if size := self._from_host.get(name):
                self._target[:size].copy_(self._host[:size], non_blocking=True)
            if size := self._to_host.get(name):
                self._host[:size].copy_(self._source[:size], non_blocking=True)
            yield name
