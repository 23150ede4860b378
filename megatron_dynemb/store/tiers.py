"""Keeps a shard's most used rows in the device tier, when a budget leaves the rest on the host.

A row's use count is halved every `HALF_LIFE` steps. It is stored with the period of its last use
and halved when it is read, so a step costs the same at any size of the table. All of this is
integer arithmetic: the parts of a column-wise table must move the same rows.
"""

from megatron_dynemb import kernels
from megatron_dynemb.kernels.step import KeyCounts, Promotion

HALF_LIFE = 128
_RIVALS = 4  # device rows that a step looks at, for each host row that it has used


class Tiers:
    def __init__(self, view: kernels.ShardView) -> None:
        self._view = view
        self._hand = 0  # goes round the device tier, as in the CLOCK algorithm

    def next_promotion(self, owner_grads: kernels.SetView, keys: KeyCounts, step: int) -> Promotion:
        """Picks the device rows that the host rows of a step contend with, after its update."""
        device_rows = self._view.weights.device_rows
        new_on_host = min(max(self._view.size - device_rows, 0), keys.inserts)
        host_rows = keys.in_host_tier + new_on_host
        first, rivals = self._hand, min(_RIVALS * host_rows, device_rows)
        if rivals:
            self._hand = (first + rivals) % device_rows
        return Promotion(owner_grads, step // HALF_LIFE, host_rows, first, rivals)
