"""Turns baskets into a model's input. A feature uses its own basket and earlier ones only."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import megatron_dynemb as de
from megatron_dynemb.recipes.dlrm.purchases import ATTRIBUTES, DAY, Integers, Purchases

SALES_DAYS = (1, 3, 7, 28, 84)
_NUM_BASKET_FEATURES = 11


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The features of `B` baskets with `N` purchases.

    It is a dataclass because Megatron's bf16 wrapper would turn a named tuple into a plain one.
    """

    of_baskets: dict[str, Tensor | de.Jagged]
    """Ids and bags that are looked up once for each basket."""
    of_purchases: dict[str, Tensor]
    baskets_N: Tensor
    """Which of the baskets each purchase is in."""
    dense_NF: Tensor


def num_dense_features(recent_sales: bool) -> int:
    """The width of `Batch.dense_NF`."""
    return _NUM_BASKET_FEATURES + len(SALES_DAYS) * recent_sales


class Features:
    def __init__(self, purchases: Purchases, *, recent_sales: bool) -> None:
        self._purchases = purchases
        self._sizes_B = np.diff(purchases.offsets)
        self._previous_B = _previous_baskets(purchases.households_B)
        self._entries_N = np.searchsorted(purchases.catalog_C, purchases.products_N)
        baskets_N = np.repeat(np.arange(len(self._sizes_B)), self._sizes_B)

        # A promotion often asks for several of a kind, such as three flavours of one yoghurt.
        kinds_C = np.unique(purchases.attributes_CA, axis=0, return_inverse=True)[1].reshape(-1)
        counts = [_group_sizes(baskets_N * len(kinds_C) + kinds_C[self._entries_N])]
        if recent_sales:
            counts += _earlier_sales(self._entries_N, purchases.seconds_B[baskets_N])
        self._counts_NF = np.log1p(np.stack(counts, axis=1), dtype=np.float32) / 2

    def batch(self, baskets_B: Integers) -> Batch:
        purchases, sizes_B = self._purchases, self._sizes_B[baskets_B]
        previous_B = self._previous_B[baskets_B]
        places_N, baskets_N = self.places(baskets_B), np.repeat(np.arange(len(sizes_B)), sizes_B)
        products_N = purchases.products_N[places_N]
        attributes_AN = purchases.attributes_CA[self._entries_N[places_N]].T.copy()
        earlier = purchases.products_N[self.places(previous_B[previous_B >= 0])]
        dense_BF = _basket_features(purchases.seconds_B[baskets_B], sizes_B)
        dense_NF = np.concatenate([dense_BF[baskets_N], self._counts_NF[places_N]], axis=1)
        return Batch(
            of_baskets={
                "household": torch.from_numpy(purchases.households_B[baskets_B]),
                "store": torch.from_numpy(purchases.stores_B[baskets_B]),
                "basket": _bags(products_N, sizes_B),
                "previous basket": _bags(earlier, self._sizes_B[previous_B] * (previous_B >= 0)),
            },
            of_purchases={
                "product": torch.from_numpy(products_N),
                **dict(zip(ATTRIBUTES, torch.from_numpy(attributes_AN), strict=True)),
            },
            baskets_N=torch.from_numpy(baskets_N),
            dense_NF=torch.from_numpy(dense_NF),
        )

    def places(self, baskets_B: Integers) -> Integers:
        """Returns the indices in `Purchases.products_N` of the baskets' purchases, in order."""
        sizes_B = self._sizes_B[baskets_B]
        shifts_B = self._purchases.offsets[baskets_B] - (sizes_B.cumsum() - sizes_B)
        return np.arange(sizes_B.sum()) + np.repeat(shifts_B, sizes_B)


def _bags(ids: Integers, sizes_B: Integers) -> de.Jagged:
    return de.Jagged(torch.from_numpy(ids), torch.from_numpy(np.append(0, sizes_B.cumsum())))


def _basket_features(seconds_B: Integers, sizes_B: Integers) -> NDArray[np.float32]:
    """Encodes the size, the time of day and the weekday. The date would not generalize."""
    angles_B = 2 * np.pi * (seconds_B % DAY) / DAY
    columns = np.log(sizes_B) / 2, np.sin(angles_B), np.cos(angles_B)
    return np.column_stack([*columns, np.eye(7)[seconds_B // DAY % 7]]).astype(np.float32)


def _previous_baskets(households_B: Integers) -> Integers:
    """Returns the index of the same household's previous basket, or -1."""
    order_B = np.argsort(households_B, kind="stable")
    follows = households_B[order_B[1:]] == households_B[order_B[:-1]]
    previous_B = np.full(len(order_B), -1)
    previous_B[order_B[1:][follows]] = order_B[:-1][follows]
    return previous_B


def _group_sizes(groups_N: Integers) -> Integers:
    _, index_N, sizes = np.unique(groups_N, return_inverse=True, return_counts=True)
    return sizes[index_N]


def _earlier_sales(entries_N: Integers, seconds_N: Integers) -> list[Integers]:
    """Counts the product's sales in each window of `SALES_DAYS` before each purchase."""
    # All products share one sorted time axis, offset so that no window spans two of them.
    span = np.ptp(seconds_N) + max(SALES_DAYS) * DAY + 1
    times_N = entries_N * span + seconds_N
    order_N = np.argsort(times_N)
    line_N, places_N = times_N[order_N], np.argsort(order_N)
    before_N = np.searchsorted(line_N, line_N)
    return [(before_N - np.searchsorted(line_N, line_N - d * DAY))[places_N] for d in SALES_DAYS]
