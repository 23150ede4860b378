"""Recommenders that only count. Each returns up to `k` items for each user, best first."""

import numpy as np

from megatron_dynemb.recipes.baskets import Baskets, Ints


def most_popular(history: Baskets, users: Ints, k: int) -> list[Ints]:
    """The items that are in most baskets, for everyone. Ties go to the lower id."""
    items, counts = np.unique(history.items, return_counts=True)
    return [items[np.lexsort((items, -counts))[:k]]] * len(users)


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
