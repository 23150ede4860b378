"""What has changed in a shard between exports."""

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.store.memory import allocate
from megatron_dynemb.store.pages import Pages


class ChangeLog:
    """Each export ends a generation. Every row is stamped with the one that last changed it.

    A stamp is twice the generation, plus 1 if the row was made in it. No export has such a row, so
    its deletion is not logged, and a generation logs at most the rows that it began with. What the
    log returns is on the host.
    """

    def __init__(self, view: kernels.ShardView, stamps: Pages) -> None:
        self._view, self._stamps = view, stamps
        self._deleted = [allocate((0, 2), torch.int64, kernels.HOST)]  # of (key, generation)

    @property
    def generation(self) -> int:
        return self._view.generation

    @generation.setter
    def generation(self, value: int) -> None:
        self._view.generation = value

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._deleted)

    def next_generation(self) -> None:
        self.generation += 1

    def changed_since(self, generation: int, rows: range) -> Tensor:
        """The numbers of those rows that were written or updated in `generation` or later."""
        stamps = self._stamps.take(rows)[:, 0]
        return (stamps >= 2 * generation).nonzero()[:, 0].cpu() + rows.start

    def note_erasing(self, keys_N: Tensor, stamps_N: Tensor) -> None:
        exported = keys_N[stamps_N != 2 * self.generation + 1]
        self.add_deleted(exported, torch.full_like(exported, self.generation))

    def add_deleted(self, keys_N: Tensor, generations_N: Tensor) -> None:
        if len(keys_N):
            self._deleted.append(torch.stack([keys_N, generations_N.long()], 1).cpu())

    def deleted(self) -> tuple[Tensor, Tensor]:
        """Erased and evicted keys, and when they went. A key may have come back since."""
        self._deleted = [torch.cat(self._deleted)]
        return self._deleted[0][:, 0].contiguous(), self._deleted[0][:, 1].contiguous()

    def forget_before(self, generation: int) -> None:
        log = torch.cat(self._deleted)
        self._deleted = [log[log[:, 1] >= generation]]
