"""Builds microbatches of histories, which are packed with no padding.

Shapes are as in `microbatch.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import megatron_dynemb as de
from megatron_dynemb.recipes.arrays import Ints, offsets_of, owners_of, padded_ranges, ranges
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.hstu.buckets import Padding, buckets_of
from megatron_dynemb.recipes.hstu.microbatch import Histories, Ranking, Targets
from megatron_dynemb.recipes.hstu.tokens import Tokens
from megatron_dynemb.recipes.logs import Catalog
from megatron_dynemb.recipes.prefixes import Prefixes

# In one microbatch. Each reads the whole table, and without gradients it may be large.
_RANKED_BASKETS, _RANKED_USERS = 8192, 1024


@dataclass(frozen=True, kw_only=True)
class Prior:
    """Candidates for each history, as flat pairs, and what each adds to its logit at weight 1."""

    histories: Ints
    items: Ints
    bonuses: NDArray[np.float32]


NO_PRIOR = Prior(
    histories=np.zeros(0, np.int64), items=np.zeros(0, np.int64), bonuses=np.zeros(0, np.float32)
)


@dataclass(frozen=True, kw_only=True)
class Collator:
    history: Prefixes
    catalog: Catalog
    tokens: Tokens

    @property
    def baskets(self) -> Baskets:
        return self.history.baskets

    def for_training(
        self, users: Ints, starts: Ints, lengths: Ints, *, mask_seen: bool = False
    ) -> tuple[Histories, Targets]:
        """Collates `lengths` baskets of each user, from that user's basket number `starts` on.

        Each predicts the next. With `mask_seen`, an item's last purchase ends its time in the
        softmax.
        """
        window = _Window(self.baskets, users, starts, lengths, ahead=1)
        places, events_E = window.places(np.flatnonzero(window.steps_E > 0), earlier=1)
        baskets_E = offsets_of(lengths)[window.histories_E[events_E]] + window.steps_E[events_E] - 1
        until_U = np.full(len(window.own_U), 0 if mask_seen else lengths.max())
        np.maximum.at(until_U, window.own_E, window.steps_E)
        return self._histories(users, window), Targets(
            places=places,
            baskets_E=torch.from_numpy(baskets_E),
            weights_E=torch.from_numpy(1 / window.basket_sizes_E[events_E]).float(),
            until_U=torch.from_numpy(until_U),
        )

    def for_ranking(
        self,
        users: Ints,
        max_length: int,
        *,
        k: int,
        exclude_seen: bool,
        prior: Prior = NO_PRIOR,
        weights: Sequence[float] = (0.0,),
    ) -> tuple[Histories, Ranking]:
        """Collates each user's latest `max_length` baskets. Each of `weights` gets its own list."""
        wholes = self.history.lengths[users]
        lengths = wholes.clip(max=max_length)
        window = _Window(self.baskets, users, wholes - lengths, lengths, prior=prior)
        bonus_WU = np.zeros((len(weights), len(window.own_U)), dtype=np.float32)
        bonus_WU[:, window.candidates] = np.outer(weights, prior.bonuses)
        excluded = window.own
        if exclude_seen:
            bonus_WU[:, window.own_E] = -np.inf
            events = self.history.events(users)
            histories, items = events.owners, self.baskets.items[events.places]
            both = np.r_[histories, owners_of(window.own_sizes_B)], np.r_[items, window.own_U]
            excluded = _jagged(*_distinct(*both)[:2])
        own_BM, is_real_BM = padded_ranges(offsets_of(window.own_sizes_B)[:-1], window.own_sizes_B)
        bonus_WBM = np.where(is_real_BM, bonus_WU[:, own_BM], np.float32(-np.inf))
        return self._histories(users, window), Ranking(
            k=k,
            last_B=torch.from_numpy(np.cumsum(lengths) - 1),
            excluded=excluded,
            own_BM=torch.from_numpy(own_BM),
            bonus_BWM=torch.from_numpy(bonus_WBM).transpose(0, 1),
        )

    def _histories(self, users: Ints, window: "_Window") -> Histories:
        lengths_B, seconds_S = window.lengths_B, self.baskets.seconds[window.numbers_S]
        read_E = np.flatnonzero(window.steps_E < lengths_B[window.histories_E])
        return Histories(
            seconds_S=torch.from_numpy(seconds_S),
            features=self._features(users, window.numbers_S),
            order=self.tokens.order(lengths_B, seconds_S, window.buckets),
            own=window.own,
            histories_S=torch.from_numpy(owners_of(lengths_B)),
            by_history=Padding.of(np.ones_like(lengths_B), window.buckets),
            by_basket=Padding.of(lengths_B, window.buckets),
            by_own_item=Padding.of(window.own_sizes_B, window.buckets),
            taken=window.places(read_E)[0],
        )

    def _features(self, users: Ints, numbers_S: Ints) -> dict[str, Tensor | de.Jagged]:
        baskets = self.baskets
        starts_S = baskets.basket_offsets[numbers_S]
        sizes_S = baskets.basket_offsets[numbers_S + 1] - starts_S
        events_E, offsets = ranges(starts_S, sizes_S), offsets_of(sizes_S)
        bags = {"items": (baskets.items[events_E], offsets)}
        if self.tokens.actions and baskets.actions is not None:
            bags["actions"] = baskets.actions[events_E], offsets
        if self.tokens.categories:
            keys, of_items = self.catalog.categories_of(bags["items"][0])
            bags["categories"] = keys, of_items[offsets]
        features: dict[str, Tensor | de.Jagged] = {
            name: de.Jagged(torch.from_numpy(keys), torch.from_numpy(ends))
            for name, (keys, ends) in bags.items()
        }
        if self.tokens.user:
            features["users"] = torch.from_numpy(baskets.user_keys[users])
        return features


class _Window:
    """The purchases in `lengths_B` baskets of each user, and in `ahead` baskets after those."""

    def __init__(
        self,
        baskets: Baskets,
        users: Ints,
        starts_B: Ints,
        lengths_B: Ints,
        *,
        ahead: int = 0,
        prior: Prior = NO_PRIOR,
    ) -> None:
        self.lengths_B, self.buckets = lengths_B, buckets_of(lengths_B)
        firsts_B = baskets.user_offsets[users] + starts_B
        self.numbers_S = ranges(firsts_B, lengths_B)
        numbers = ranges(firsts_B, lengths_B + ahead)
        sizes = baskets.basket_offsets[numbers + 1] - baskets.basket_offsets[numbers]
        items_E = baskets.items[ranges(baskets.basket_offsets[numbers], sizes)]
        self.basket_sizes_E = np.repeat(sizes, sizes)
        self.histories_E = np.repeat(owners_of(lengths_B + ahead), sizes)
        self.steps_E = np.repeat(numbers, sizes) - firsts_B[self.histories_E]
        both = np.r_[self.histories_E, prior.histories], np.r_[items_E, prior.items]
        self.own_U, self.own_sizes_B, indices = _distinct(*both)
        self.own_E, self.candidates = np.split(indices, [len(items_E)])
        self.own = _jagged(self.own_U, self.own_sizes_B)

    def places(self, events_E: Ints, *, earlier: int = 0) -> tuple[list[Tensor], Ints]:
        """Returns these purchases' flat indices in each bucket, and the purchases in that order.

        Each is put at its own basket, or at one that much `earlier`.
        """
        histories_E, steps_E = self.histories_E[events_E], self.steps_E[events_E] - earlier
        places, orders = [], []
        columns_E = self.own_E[events_E] - offsets_of(self.own_sizes_B)[histories_E]
        for members_R in self.buckets:
            rows_B = np.full(len(self.lengths_B), -1)
            rows_B[members_R] = np.arange(len(members_R))
            its = np.flatnonzero(rows_B[histories_E] >= 0)
            shape = (
                len(members_R),
                *(n[members_R].max() for n in (self.lengths_B, self.own_sizes_B)),
            )
            where: Any = rows_B[histories_E[its]], steps_E[its], columns_E[its]
            places.append(torch.from_numpy(np.ravel_multi_index(where, shape)))
            orders.append(events_E[its])
        return places, np.concatenate(orders)


def cuts_for_ranking(lengths_B: Ints, max_length: int, multiple: int = 1) -> Ints:
    """Cuts histories into microbatches of about equal cost, whose number `multiple` divides."""
    ends_B = np.cumsum(lengths_B.clip(max=max_length).clip(min=_RANKED_BASKETS // _RANKED_USERS))
    count = math.ceil(ends_B[-1] / _RANKED_BASKETS / multiple) * multiple
    return np.searchsorted(ends_B, ends_B[-1] * np.arange(1, count) / count)


def _distinct(histories: Ints, items: Ints) -> tuple[Ints, Ints, Ints]:
    """Returns each history's distinct items, packed, their numbers, and each pair's index there."""
    keys, ranks = np.unique(items, return_inverse=True)
    pairs, indices = np.unique(histories * len(keys) + ranks, return_inverse=True)
    return keys[pairs % len(keys)], np.bincount(pairs // len(keys)), indices


def _jagged(values: Ints, sizes: Ints) -> de.Jagged:
    return de.Jagged(torch.from_numpy(values), torch.from_numpy(offsets_of(sizes)))
