"""Kernels for the forward and backward of a lookup."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_dynemb.kernels.library import SetView, empty, native, threads

_POOLING = {pooling.name: pooling for pooling in native.Pooling}


class Features:
    """The features of one lookup. Each kernel runs once for all of them.

    The caller keeps ids and offsets alive until `assign`, weights and scores for longer.
    """

    def __init__(self) -> None:
        self._native = native.Features()

    def add(
        self,
        working_set: SetView,
        ids: Tensor,
        pooling: str = "none",
        offsets: Tensor | None = None,
        num_bags: int = 0,
        weights: Tensor | None = None,
        padding: int | None = None,
        counted: bool = True,
        scores: Tensor | None = None,
    ) -> None:
        self._native.add(
            working_set,
            _POOLING[pooling],
            ids.data_ptr(),
            ids.numel(),
            0 if offsets is None else offsets.data_ptr(),
            0 if offsets is None else offsets.numel(),
            num_bags,
            0 if weights is None else weights.data_ptr(),
            padding is not None,
            padding or 0,
            counted,
            0 if scores is None else scores.data_ptr(),
        )

    def find_bad_offset(self) -> tuple[int, int] | None:
        """The feature and the position of the first offset that is out of order or range."""
        found = native.check_offsets(self._native)
        return None if found[0] < 0 else found

    def assign(self) -> None:
        """Maps ids to slots, making slots for new keys."""
        self._slots = empty(native.scratch_size(self._native), torch.int32)
        native.assign(self._native, self._slots.data_ptr(), threads())

    def last_slot(self, feature: int) -> int:
        return self._native.last_slot(feature)

    def pool(self, outputs: Sequence[Tensor]) -> None:
        native.pool(self._native, [output.data_ptr() for output in outputs], threads())

    def accumulate(self, grads: Sequence[Tensor | None], targets: Sequence[SetView]) -> None:
        addresses = [0 if grad is None else grad.data_ptr() for grad in grads]
        native.accumulate(self._native, addresses, targets, threads())

    def weight_gradients(self, feature: int, grad: Tensor, num_ids: int) -> Tensor:
        out = empty(num_ids, torch.float32).zero_()
        native.weight_gradients(self._native, feature, grad.data_ptr(), out.data_ptr(), threads())
        return out
