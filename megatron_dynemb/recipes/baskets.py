"""Groups a log into each user's sequence of baskets, and holds out the last for evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megatron_dynemb.recipes.arrays import Ints, offsets_of

if TYPE_CHECKING:
    from megatron_dynemb.recipes.logs import Log

_BLOCK_EVENTS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Baskets:
    """A two-level jagged array: each user's baskets, oldest first, and each basket's items.

    A basket is a set: its items are distinct and sorted by id, so their order has no meaning.
    Users are numbered from 0 in the order of `user_keys`. Items keep their raw ids.
    """

    user_keys: Ints
    user_offsets: Ints
    seconds: Ints
    basket_offsets: Ints
    items: Ints
    actions: Ints | None = None  # for each of `items`, the user's last action on it in the basket

    @classmethod
    def from_events(
        cls,
        *,
        users: Ints,
        baskets: Ints,
        seconds: Ints,
        items: Ints,
        actions: Ints | None = None,
    ) -> "Baskets":
        """Group events, in any order, by user and basket id.

        A basket's time is that of its first event, and its id orders baskets of the same time.
        """
        return _group(users, baskets, seconds, items, actions, ticks=1)

    @classmethod
    def from_log(cls, log: "Log") -> "Baskets":
        """Group a log by its baskets, or by time to the microsecond if it has none."""
        baskets = log.micros if log.baskets is None else log.baskets
        return _group(log.users, baskets, log.micros, log.items, log.actions, ticks=10**6)

    @property
    def num_users(self) -> int:
        return len(self.user_offsets) - 1

    @property
    def num_baskets(self) -> int:
        return len(self.seconds)

    def user_number(self, key: int) -> int:
        """Returns the index of the user who has this key, or raises `KeyError`."""
        user = int(np.searchsorted(self.user_keys, key))
        if user == self.num_users or self.user_keys[user] != key:
            raise KeyError(key)
        return user

    def of_user(self, user: int) -> range:
        """Returns the indices of a user's baskets."""
        return range(self.user_offsets[user], self.user_offsets[user + 1])

    def items_in(self, baskets: range) -> Ints:
        """Returns the items of consecutive baskets, concatenated."""
        return self.items[self.basket_offsets[baskets.start] : self.basket_offsets[baskets.stop]]

    def split(self, *, validate: bool = False) -> "Split":
        """Hold out each user's last basket or, to tune on, drop it and hold out the one before.

        Where each event is a basket of its own, this is leave-one-out.
        """
        test = self.hold_out_last()
        return test.history.hold_out_last() if validate else test

    def hold_out_last(self) -> "Split":
        """Take the last basket away from every user who has an earlier one."""
        lengths = np.diff(self.user_offsets)
        users = np.flatnonzero(lengths > 1)
        last = self.user_offsets[users + 1] - 1
        kept = np.ones(self.num_baskets, dtype=bool)
        kept[last] = False
        sizes = np.diff(self.basket_offsets)
        kept_items = np.repeat(kept, sizes)
        history = Baskets(
            user_keys=self.user_keys,
            user_offsets=offsets_of(lengths - (lengths > 1)),
            seconds=self.seconds[kept],
            basket_offsets=offsets_of(sizes[kept]),
            items=self.items[kept_items],
            actions=None if self.actions is None else self.actions[kept_items],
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

    def without_seen(self) -> "Split":
        """Keep as targets only the items that are new to their user, and the users who have any."""
        new = [
            target[~np.isin(target, self.history.items_in(self.history.of_user(user)))]
            for user, target in zip(self.users, self.targets, strict=True)
        ]
        kept = [index for index, target in enumerate(new) if len(target)]
        return replace(self, users=self.users[kept], targets=[new[index] for index in kept])


def _group(
    users: Ints, baskets: Ints, times: Ints, items: Ints, actions: Ints | None, *, ticks: int
) -> Baskets:
    """Sorts events into baskets, one block of users at a time to bound the temporary memory.

    `times` counts `ticks` per second.
    """
    # Sized for the worst case. Pages that are never written take no memory.
    user_keys, user_ends, seconds, basket_ends, kept_items, kept_actions = (
        np.zeros(len(users) + 1, dtype=np.int64) for _ in range(6)
    )
    user = basket = item = 0
    for events in _blocks_of_users(users):
        events = events[np.lexsort((times[events], baskets[events], users[events]))]
        opens = _starts_run(users[events], baskets[events])
        openers = events[opens]
        by_time = np.lexsort((times[openers], users[openers]))
        openers = openers[by_time]
        numbers = np.argsort(by_time)[np.cumsum(opens) - 1]
        by_item = np.lexsort((items[events], numbers))
        events, numbers = events[by_item], numbers[by_item]
        last = np.roll(_starts_run(numbers, items[events]), -1)
        events, sizes = events[last], np.bincount(numbers[last])
        keys, lengths = np.unique(users[openers], return_counts=True)

        user_keys[user : user + len(keys)] = keys
        user_ends[user + 1 : user + 1 + len(keys)] = basket + np.cumsum(lengths)
        seconds[basket : basket + len(sizes)] = times[openers] // ticks
        basket_ends[basket + 1 : basket + 1 + len(sizes)] = item + np.cumsum(sizes)
        kept_items[item : item + len(events)] = items[events]
        if actions is not None:
            kept_actions[item : item + len(events)] = actions[events]
        user, basket, item = user + len(keys), basket + len(sizes), item + len(events)
    return Baskets(
        user_keys=user_keys[:user],
        user_offsets=user_ends[: user + 1],
        seconds=seconds[:basket],
        basket_offsets=basket_ends[: basket + 1],
        items=kept_items[:item],
        actions=None if actions is None else kept_actions[:item],
    )


def _blocks_of_users(users: Ints) -> Iterator[Ints]:
    """Yields the event indices of each range of user keys, in blocks that fit the CPU's cache.

    Numpy sorts 16-bit numbers by radix, so the time is linear in the events.
    """
    blocks = min(len(users) // _BLOCK_EVENTS + 1, 2**16)
    if not len(users):
        return
    sample = np.sort(np.random.default_rng(0).choice(users, 32 * blocks))
    block_of = np.searchsorted(sample[32::32], users).astype(np.uint16)
    ends = np.cumsum(np.bincount(block_of))
    yield from filter(len, np.split(np.argsort(block_of, kind="stable"), ends))


def _starts_run(first: Ints, second: Ints) -> NDArray[np.bool_]:
    starts = np.ones(len(first), dtype=bool)
    starts[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    return starts
