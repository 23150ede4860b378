"""Groups a log into each user's sequence of baskets, and holds out the last for evaluation."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megatron_dynemb.recipes.arrays import Ints, offsets_of
from megatron_dynemb.recipes.disk_arrays import Spool, partitioned, splitters_of

if TYPE_CHECKING:
    from megatron_dynemb.recipes.logs import Log

_BLOCK_EVENTS = 1 << 16  # what fits the CPU's cache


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
    """Sorts events into baskets on disk, one block of users at a time.

    `times` counts `ticks` per second.
    """
    names = [option.name for option in fields(Baskets)][: None if actions is not None else -1]
    spools = {name: Spool() for name in names}
    for name in ("user_offsets", "basket_offsets"):
        spools[name].append([0])
    columns = [users, baskets, times, items, *([] if actions is None else [actions])]
    for block in partitioned(users, splitters_of(users, _BLOCK_EVENTS), columns):
        part = _group_in_memory(*block)
        part = replace(
            part,
            user_offsets=part.user_offsets[1:] + len(spools["seconds"]),
            seconds=part.seconds // ticks,
            basket_offsets=part.basket_offsets[1:] + len(spools["items"]),
        )
        for name, spool in spools.items():
            spool.append(getattr(part, name))
    return Baskets(**{name: spool.finish() for name, spool in spools.items()})


def _group_in_memory(
    users: Ints, baskets: Ints, times: Ints, items: Ints, actions: Ints | None = None
) -> Baskets:
    events = np.lexsort((times, baskets, users))
    opens = _starts_run(users[events], baskets[events])
    openers = events[opens]
    by_time = np.lexsort((times[openers], users[openers]))
    openers = openers[by_time]
    numbers = np.argsort(by_time)[np.cumsum(opens) - 1]
    by_item = np.lexsort((items[events], numbers))
    events, numbers = events[by_item], numbers[by_item]
    last = np.roll(_starts_run(numbers, items[events]), -1)
    keys, lengths = np.unique(users[openers], return_counts=True)
    return Baskets(
        user_keys=keys,
        user_offsets=offsets_of(lengths),
        seconds=times[openers],
        basket_offsets=offsets_of(np.bincount(numbers[last])),
        items=items[events[last]],
        actions=None if actions is None else actions[events[last]],
    )


def _starts_run(first: Ints, second: Ints) -> NDArray[np.bool_]:
    starts = np.ones(len(first), dtype=bool)
    starts[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    return starts
