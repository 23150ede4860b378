"""A side that only copies as many bytes as each phase of our step must move."""

import torch
import torch.distributed as dist
from torch import Tensor

from tools.bench.sides import Phases
from tools.bench.workloads import Step, Workload

_BUFFER_BYTES = 256 << 20  # well past any cache


def bytes_of(
    workload: Workload, upstream: list[Tensor], step: Step, state_rows: int
) -> list[tuple[str, int, int]]:
    """Each phase of our step, the bytes that it reads and writes, and the bytes that it sends.

    A row counts once in each microbatch that uses it. Indexes and hash maps do not count.
    `state_rows` is the optimizer's state for a row, in rows: next to none for row-wise Adagrad.
    """
    row_bytes, output_bytes = 4 * workload.dim, sum(gradient.nbytes for gradient in upstream)
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    by_table = [torch.cat([f.rows for f in features]) for features in zip(*step, strict=True)]
    of_step = row_bytes * sum(len(rows.unique()) for rows in by_table)
    sent = 0 if ranks == 1 else _mean_over_ranks(of_step) * (ranks - 1) // ranks
    phases = []
    for microbatch in step:
        ids = sum(feature.rows.nbytes for feature in microbatch)
        rows = row_bytes * sum(len(feature.rows.unique()) for feature in microbatch)
        phases.append(("forward", ids + rows + output_bytes, sent // len(step)))
        phases.append(("backward", output_bytes + 2 * rows, 0))
    # A gradient that travels is read by its sender, and read and written in its owner's sum.
    phases.append(("finalize", 3 * sent, sent))
    return [*phases, ("update", (3 + 2 * state_rows) * of_step, 0)]


class Copies:
    """Reads and writes in one stream what we read and write by key.

    On several ranks, the rows that other ranks own also cross a bare all-to-all in each direction.
    """

    def __init__(self, workload: Workload, upstream: list[Tensor], state_rows: int = 0) -> None:
        self._workload, self._upstream, self._state_rows = workload, upstream, state_rows
        self._source, self._target = torch.ones((2, _BUFFER_BYTES), dtype=torch.uint8)
        self._at = 0

    def prepare(self, step: Step) -> Phases:
        return self._copy(bytes_of(self._workload, self._upstream, step, self._state_rows))

    def _copy(self, phases: list[tuple[str, int, int]]) -> Phases:
        for name, moved, sent in phases:
            target, source = self._next(moved // 2)
            target.numpy()[:] = source.numpy()  # one memcpy
            if sent:
                self._send(sent)
            yield name

    def _send(self, sent: int) -> None:
        ranks = dist.get_world_size()
        sizes = [sent // (ranks - 1) * (rank != dist.get_rank()) for rank in range(ranks)]
        dist.all_to_all_single(*self._next(sum(sizes)), sizes, sizes)

    def _next(self, size: int) -> tuple[Tensor, Tensor]:
        begin = self._at if self._at + size <= _BUFFER_BYTES else 0
        self._at = begin + size
        return self._target[begin : self._at], self._source[begin : self._at]


def _mean_over_ranks(value: int) -> int:
    total = torch.tensor(value)
    dist.all_reduce(total)
    return int(total) // dist.get_world_size()
