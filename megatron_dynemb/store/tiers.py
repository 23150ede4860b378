"""Keeps a shard's most used rows in the device tier, when a budget leaves the rest on the host.

A row's use count is halved every `HALF_LIFE` steps. It is stored with the period of its last use
and halved when it is read, so a step costs the same at any size of the table. All of this is
integer arithmetic: the parts of a column-wise table must move the same rows.
"""

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.store.pages import Pages

HALF_LIFE = 128
_COUNT_BITS = 32
_MAX_COUNT = 2**_COUNT_BITS - 1
_RIVALS = 4  # device rows that a step looks at, for each host row that it has used


class Tiers:
    def __init__(self, view: kernels.ShardView, use_counts: Pages) -> None:
        self._view, self._use_counts = view, use_counts
        self._hand = 0  # goes round the device tier, as in the CLOCK algorithm

    def count_and_promote(self, rows_N: Tensor, uses_N: Tensor, step: int) -> int:
        """Counts a step's uses, and swaps hot host rows for cold device rows. Returns how many.

        It moves rows, so no slot may be read after it.
        """
        period, device_rows = step // HALF_LIFE, self._view.weights.device_rows
        counts_N = (self._counts_of(rows_N, period) + uses_N).clamp_(max=_MAX_COUNT)
        self._use_counts.put(rows_N, counts_N + (period << _COUNT_BITS))

        on_host = (rows_N >= device_rows).nonzero()[:, 0]
        if not len(on_host) or not device_rows:
            return 0
        count = min(_RIVALS * len(on_host), device_rows)
        rivals = torch.arange(self._hand, self._hand + count, device=rows_N.device) % device_rows
        self._hand = (self._hand + count) % device_rows

        pairs = min(len(on_host), count)
        hot, hottest = (t[:pairs] for t in counts_N[on_host].sort(descending=True, stable=True))
        cold, coldest = (t[:pairs] for t in self._counts_of(rivals, period).sort(stable=True))
        # It takes a clear lead, or rows with about equal counts would change places in every step.
        moves = int((hot > 2 * cold + 1).sum())
        promoted, demoted = rows_N[on_host[hottest[:moves]]], rivals[coldest[:moves]]
        kernels.shard.swap_rows(self._view, promoted, demoted)
        return moves

    def _counts_of(self, rows_N: Tensor, period: int) -> Tensor:
        stored_N = self._use_counts.take(rows_N)[:, 0]
        age_N = (period - (stored_N >> _COUNT_BITS)).clamp_(0, _COUNT_BITS)
        return (stored_N & _MAX_COUNT) >> age_N
