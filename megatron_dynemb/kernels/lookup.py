"""Kernels for the forward and backward of a lookup."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_dynemb.kernels.library import HOST, SetView, device_of, empty, native, run

_POOLING = {pooling.name: pooling.value for pooling in native.Pooling}


class Routes(NamedTuple):
    """The slots whose rows other ranks own, by rank and table."""

    counts_WT: Tensor
    order: Tensor
    keys: Tensor


class Claim(NamedTuple):
    """All that the host must know to go on with a lookup."""

    bad_offset: tuple[int, int] | None  # the first one's feature and position
    copies: list[int]  # for each set, how many rows `initialise` must write
    borrowed: list[int]  # for each set, the last slot of its parent that it uses, or -1
    routes: Routes | None  # with several ranks


class Feature(Protocol):
    """`Feature` of csrc/common/working_set.h. Tensors are contiguous, and int64 or float32."""

    ids: Tensor
    pooling: str
    offsets: Tensor | None
    num_bags: int
    weights: Tensor | None
    padding: int | None
    counted: bool
    scores: Tensor | None


class Features:
    """The features of one lookup, each with its working set. Each kernel runs once for all.

    The caller keeps ids and offsets alive until `claim`, weights and scores for longer.
    """

    def __init__(self, features: Sequence[Feature], sets: Sequence[SetView]) -> None:
        self._native = native.Features()
        add = self._native.add
        for f, working_set in zip(features, sets, strict=True):
            offsets = f.offsets
            add(
                working_set,
                _POOLING[f.pooling],
                f.ids.data_ptr(),
                f.ids.numel(),
                0 if offsets is None else offsets.data_ptr(),
                0 if offsets is None else offsets.numel(),
                f.num_bags,
                0 if f.weights is None else f.weights.data_ptr(),
                f.padding is not None,
                f.padding or 0,
                f.counted,
                0 if f.scores is None else f.scores.data_ptr(),
            )

    def find_bad_offset(self, sets: list[SetView]) -> tuple[int, int] | None:
        """The feature and the position of the first offset that is out of order or range."""
        found = run(device_of(sets), "check_offsets", self._native)
        return None if found[0] < 0 else found

    def claim(
        self, sets: list[SetView], parents: list[SetView], locating: bool, world: int, most: int
    ) -> Claim:
        """Gives the ids slots, and finds where the rows of new slots are, unless an offset is bad.

        On a GPU, this is the one time that a lookup waits. It routes at `most` that many keys.
        """
        self._device = device = device_of(sets)
        self._slots = empty(native.scratch_size(self._native), torch.int32, device)
        arguments = self._native, self._slots.data_ptr(), sets, parents, locating, world
        if world == 1:
            routes, found = None, run(device, "claim", *arguments, 0, 0, 0)
        else:
            counts_WT = empty((world, len(sets)), torch.int64, HOST)
            order, keys = empty(most, torch.int32, device), empty(most, torch.int64, device)
            addresses = (tensor.data_ptr() for tensor in (counts_WT, order, keys))
            found = run(device, "claim", *arguments, *addresses)
            routes = Routes(counts_WT, order, keys[: int(counts_WT.numpy().sum())])
        bad = found.bad_offset
        return Claim(None if bad[0] < 0 else bad, found.copies, found.borrowed, routes)

    def last_slot(self, feature: int) -> int:
        return self._native.last_slot(feature)

    def pool(self, outputs: Sequence[Tensor]) -> None:
        run(self._device, "pool", self._native, [*map(Tensor.data_ptr, outputs)])

    def accumulate(self, grads: Sequence[Tensor | None], targets: Sequence[SetView]) -> None:
        addresses = [0 if grad is None else grad.data_ptr() for grad in grads]
        run(self._device, "accumulate", self._native, addresses, targets)

    def weight_gradients(self, feature: int, grad: Tensor, num_ids: int) -> Tensor:
        out = grad.new_zeros(num_ids)
        run(
            self._device, "weight_gradients", self._native, feature, grad.data_ptr(), out.data_ptr()
        )
        return out
