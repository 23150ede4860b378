"""Keeps a shard's hottest rows in the device's memory, when a budget leaves the rest on the host.

A row's heat is its number of uses, halved every `HALF_LIFE` steps. It is stored with the period of
its last use and halved when it is read, so a step costs the same at any size of the table. All of
this is integer arithmetic: the parts of a column-wise table must move the same rows.
"""

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.store.pages import Pages

HALF_LIFE = 128
_HEAT_BITS = 32
_HOTTEST = 2**_HEAT_BITS - 1
_RIVALS = 4  # near rows that a step looks at, for each far row that it has used


class Tiers:
    def __init__(self, view: kernels.ShardView, heat: Pages) -> None:
        self._view, self._heat = view, heat
        self._hand = 0  # goes round the near rows

    def note_step(self, rows_N: Tensor, uses_N: Tensor, step: int) -> int:
        """Warms the distinct rows of a step, and brings hot ones near. Returns how many came.

        It moves rows, so no slot may be read after it.
        """
        period, near_rows = step // HALF_LIFE, self._view.weights.near_rows
        heat_N = (self._heat_of(rows_N, period) + uses_N).clamp_(max=_HOTTEST)
        self._heat.put(rows_N, heat_N + (period << _HEAT_BITS))

        far = (rows_N >= near_rows).nonzero()[:, 0]
        if not len(far) or not near_rows:
            return 0
        count = min(_RIVALS * len(far), near_rows)
        rivals = torch.arange(self._hand, self._hand + count, device=far.device) % near_rows
        self._hand = (self._hand + count) % near_rows

        pairs = min(len(far), count)
        hot, hottest = (t[:pairs] for t in heat_N[far].sort(descending=True, stable=True))
        cold, coldest = (t[:pairs] for t in self._heat_of(rivals, period).sort(stable=True))
        # A clear lead, or rows of about equal heat would change places in every step.
        moves = int((hot > 2 * cold + 1).sum())
        kernels.shard.swap(self._view, rows_N[far[hottest[:moves]]], rivals[coldest[:moves]])
        return moves

    def _heat_of(self, rows_N: Tensor, period: int) -> Tensor:
        stored_N = self._heat.take(rows_N)[:, 0]
        age_N = (period - (stored_N >> _HEAT_BITS)).clamp_(0, _HEAT_BITS)
        return (stored_N & _HOTTEST) >> age_N
