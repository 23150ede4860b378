"""Microbatches of purchase histories, and the order in which training sees them.

Shapes: B histories, T baskets in the longest, U distinct items in the richest, N negatives.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_dynemb.recipes.baskets import Baskets, offsets_of
from megatron_dynemb.recipes.config import TrainConfig


@dataclass(frozen=True, kw_only=True)
class Histories:
    """Runs of baskets, padded at the end with empty baskets.

    `items` and `offsets` hold the B x T baskets as bags. `own_BU` lists the distinct items of each
    history in ascending order, and `bought_BTU` is 1 where basket t holds item u. No id is free
    to mean padding, so a short list repeats its last item, with `is_own_BU` false.
    """

    items: Tensor
    offsets: Tensor
    seconds_BT: Tensor
    lengths_B: Tensor
    own_BU: Tensor
    is_own_BU: Tensor
    bought_BTU: Tensor


@dataclass(frozen=True, kw_only=True)
class Negatives:
    """Items drawn with replacement, with the log of the number of draws expected of each."""

    items_N: Tensor
    log_expected_N: Tensor


def collate(history: Baskets, windows: Sequence[range]) -> Histories:
    """One microbatch from runs of basket numbers. There may be no runs, but none may be empty."""
    items = [history.items_in(window) for window in windows]
    distinct = [np.unique(each, return_inverse=True) for each in items]
    B = len(windows)
    T = max((len(window) for window in windows), default=1)
    U = max((len(own) for own, _ in distinct), default=1)

    sizes_BT = np.zeros((B, T), dtype=np.int64)
    seconds_BT = np.zeros((B, T), dtype=np.int64)
    own_BU = np.zeros((B, U), dtype=np.int64)
    is_own_BU = np.zeros((B, U), dtype=bool)
    bought_BTU = np.zeros((B, T, U), dtype=np.float32)
    for b, (window, (own, columns)) in enumerate(zip(windows, distinct, strict=True)):
        sizes_BT[b, : len(window)] = np.diff(history.basket_offsets[window.start : window.stop + 1])
        seconds_BT[b, : len(window)] = history.seconds[window.start : window.stop]
        own_BU[b, : len(own)], own_BU[b, len(own) :] = own, own[-1]
        is_own_BU[b, : len(own)] = True
        bought_BTU[b, np.repeat(np.arange(T), sizes_BT[b]), columns] = 1
    return Histories(
        items=torch.from_numpy(np.concatenate([history.items[:0], *items])),
        offsets=torch.from_numpy(offsets_of(sizes_BT.ravel())),
        seconds_BT=torch.from_numpy(seconds_BT),
        lengths_B=torch.tensor([len(window) for window in windows], dtype=torch.int64),
        own_BU=torch.from_numpy(own_BU),
        is_own_BU=torch.from_numpy(is_own_BU),
        bought_BTU=torch.from_numpy(bought_BTU),
    )


class NegativeSampler:
    """Draws items in proportion to a power of the number of baskets that hold them."""

    def __init__(self, history: Baskets, *, power: float) -> None:
        self._items, counts = np.unique(history.items, return_counts=True)
        weights = counts.astype(np.float64) ** power
        self._probabilities = weights / weights.sum()
        self._boundaries = np.cumsum(self._probabilities)[:-1]

    def draw(self, n: int, rng: np.random.Generator) -> Negatives:
        drawn = np.searchsorted(self._boundaries, rng.random(n), side="right")
        return Negatives(
            items_N=torch.from_numpy(self._items[drawn]),
            log_expected_N=torch.from_numpy(np.log(n * self._probabilities[drawn])).float(),
        )


def training_steps(
    history: Baskets, config: TrainConfig, *, rank: int, ranks: int
) -> Iterator[list[tuple[Histories, Negatives]]]:
    """This rank's microbatches, for each step.

    Every rank draws the whole step from the same seed and keeps its share. So a step holds the
    same histories and negatives whatever the numbers of ranks and microbatches.
    """
    rng = np.random.default_rng(config.seed)
    sampler = NegativeSampler(history, power=config.negative_power)
    users = _shuffled_users(history, rng)
    for _ in range(config.steps):
        windows = [
            _random_window(history.of_user(user), config.model.max_baskets, rng)
            for user in itertools.islice(users, config.batch_size)
        ]
        negatives = sampler.draw(config.negatives, rng)
        # Like lengths go together: that spares padding, and ranks wait less for each other.
        windows.sort(key=len)
        own_share = windows[rank::ranks]
        cuts = [len(own_share) * i // config.microbatches for i in range(config.microbatches + 1)]
        yield [
            (collate(history, own_share[start:stop]), negatives)
            for start, stop in itertools.pairwise(cuts)
        ]


def _shuffled_users(history: Baskets, rng: np.random.Generator) -> Iterator[int]:
    users = np.flatnonzero(np.diff(history.user_offsets) > 1)
    if len(users) == 0:
        raise ValueError("no user has two baskets to train on, so there is nothing to predict")
    while True:
        yield from rng.permutation(users).tolist()


def _random_window(baskets: range, limit: int, rng: np.random.Generator) -> range:
    start = rng.integers(max(len(baskets) - limit, 0) + 1)
    return baskets[start : start + limit]
