"""A purchase log as each user's sequence of baskets, and its split in time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def offsets_of(lengths: Ints) -> Ints:
    """The `len(lengths) + 1` boundaries of consecutive runs with these lengths."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


@dataclass(frozen=True, kw_only=True)
class Baskets:
    """Users own runs of baskets, oldest first, and baskets own runs of items.

    A basket is a set: its items are distinct and sorted by id, so their order says nothing.
    Users are numbered from 0 in the order of their ids. Items keep their raw ids.
    """

    user_offsets: Ints
    seconds: Ints
    basket_offsets: Ints
    items: Ints

    @classmethod
    def from_events(cls, *, users: Ints, baskets: Ints, seconds: Ints, items: Ints) -> "Baskets":
        """Group events, in any order, by user and basket id.

        A basket's time is that of its first event, and its id orders baskets of the same time.
        """
        by_basket = np.lexsort((seconds, baskets, users))
        users, baskets, items = users[by_basket], baskets[by_basket], items[by_basket]
        opens = _starts_run(users, baskets)
        basket_users, basket_seconds = users[opens], seconds[by_basket][opens]

        by_time = np.lexsort((basket_seconds, basket_users))
        event_baskets = np.argsort(by_time)[np.cumsum(opens) - 1]
        by_item = np.lexsort((items, event_baskets))
        event_baskets, items = event_baskets[by_item], items[by_item]
        distinct = _starts_run(event_baskets, items)
        return cls(
            user_offsets=offsets_of(np.unique(basket_users, return_counts=True)[1]),
            seconds=basket_seconds[by_time],
            basket_offsets=offsets_of(np.bincount(event_baskets[distinct])),
            items=items[distinct],
        )

    @property
    def num_users(self) -> int:
        return len(self.user_offsets) - 1

    @property
    def num_baskets(self) -> int:
        return len(self.seconds)

    def of_user(self, user: int) -> range:
        """The numbers of a user's baskets."""
        return range(self.user_offsets[user], self.user_offsets[user + 1])

    def items_in(self, baskets: range) -> Ints:
        """The items of consecutive baskets, one basket after another."""
        return self.items[self.basket_offsets[baskets.start] : self.basket_offsets[baskets.stop]]

    def hold_out_last(self) -> "Split":
        """Take the last basket away from every user who has an earlier one."""
        lengths = np.diff(self.user_offsets)
        users = np.flatnonzero(lengths > 1)
        last = self.user_offsets[users + 1] - 1
        kept = np.ones(self.num_baskets, dtype=bool)
        kept[last] = False
        sizes = np.diff(self.basket_offsets)
        history = Baskets(
            user_offsets=offsets_of(lengths - (lengths > 1)),
            seconds=self.seconds[kept],
            basket_offsets=offsets_of(sizes[kept]),
            items=self.items[np.repeat(kept, sizes)],
        )
        targets = [self.items_in(range(basket, basket + 1)) for basket in last]
        return Split(history=history, users=users, targets=targets)


@dataclass(frozen=True, kw_only=True)
class Split:
    """`targets[i]` is the basket that follows the history of `users[i]`.

    Models and baselines are given `history` and `users` alone; only the metrics see `targets`.
    """

    history: Baskets
    users: Ints
    targets: list[Ints]


def _starts_run(first: Ints, second: Ints) -> NDArray[np.bool_]:
    starts = np.ones(len(first), dtype=bool)
    starts[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    return starts
