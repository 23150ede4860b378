"""Recommenders that only count. Each returns up to `k` items for each user, best first."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.disk_arrays import spans
from megatron_dynemb.recipes.hstu.evaluation.covisitation import Votes
from megatron_dynemb.recipes.prefixes import Prefixes

POPULAR = "most popular"
_USERS_AT_ONCE = 1 << 10


@dataclass(frozen=True)
class Popularity:
    """All items in ascending order, and how many baskets have each."""

    keys: Ints
    counts: Ints

    @cached_property
    def ranked(self) -> Ints:
        """Those that any basket has, by their counts and then by key."""
        return self.keys[np.argsort(-self.counts, kind="stable")[: np.count_nonzero(self.counts)]]

    def of(self, items: Ints) -> Ints:
        return self.counts[self.keys.searchsorted(items)]


def all_baselines(
    history: Prefixes, popularity: Popularity, votes: Votes, users: Ints, k: int, *, new: bool
) -> dict[str, list[Ints]]:
    """`new` skips the user's own items, and so the baselines that have no others."""
    lists = {POPULAR: most_popular(history, popularity, users, k, new=new)}
    if not new:
        lists["own most bought"] = own_most_bought(history, users, k)
        lists["own, then most popular"] = own_most_bought(history, users, k, popularity)
    return lists | {"co-visitation": votes.lists(k)}


def most_popular(
    history: Prefixes, popularity: Popularity, users: Ints, k: int, *, new: bool = False
) -> list[Ints]:
    if not new:
        return [popularity.ranked[:k]] * len(users)
    lists = []
    for seen in _items_of(history, users):
        enough = popularity.ranked[: k + len(seen)]
        lists.append(enough[~np.isin(enough, seen)][:k].copy())
    return lists


def own_most_bought(
    history: Prefixes, users: Ints, k: int, popularity: Popularity | None = None
) -> list[Ints]:
    """Ranks items by how many of the user's baskets have them.

    Ties go to the more popular, or without `popularity` to the one bought first. The list is short
    for a user who has bought fewer than `k` items.
    """
    lists = []
    for bought in _items_of(history, users):
        items, first, counts = np.unique(bought, return_index=True, return_counts=True)
        ties = first if popularity is None else -popularity.of(items)
        lists.append(items[np.lexsort((ties, -counts))[:k]])
    return lists


def _items_of(history: Prefixes, users: Ints) -> Iterator[Ints]:
    for some in spans(len(users), _USERS_AT_ONCE):
        yield from map(history.items_of, users[some])
