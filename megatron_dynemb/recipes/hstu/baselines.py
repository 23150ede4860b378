"""Recommenders that only count. Each returns up to `k` items for each user, best first."""

import numpy as np

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.baskets import Baskets


def most_popular(history: Baskets, users: Ints, k: int, *, new: bool = False) -> list[Ints]:
    """The items that are in most baskets, or with `new` in none of the user's. Ties go by key."""
    items, counts = np.unique(history.items, return_counts=True)
    ranked = items[np.lexsort((items, -counts))]
    if not new:
        return [ranked[:k]] * len(users)
    lists = []
    for user in users:
        seen = history.items_in(history.of_user(user))
        enough = ranked[: k + len(seen)]
        lists.append(enough[~np.isin(enough, seen)][:k])
    return lists


def own_most_bought(history: Baskets, users: Ints, k: int) -> list[Ints]:
    """The items that are in most of the user's own baskets. Ties go to the one bought first.

    The list is short for a user who has bought fewer than `k` items.
    """
    lists = []
    for user in users:
        bought = history.items_in(history.of_user(user))
        items, first, counts = np.unique(bought, return_index=True, return_counts=True)
        lists.append(items[np.lexsort((first, -counts))[:k]])
    return lists
