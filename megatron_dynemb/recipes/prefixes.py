"""The beginnings of users' histories, which is what a split leaves. Nothing is copied."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megatron_dynemb.recipes.arrays import Ints, owners_of, ranges
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.disk_arrays import release_pages, spans

NEVER = -(2**62)
_BASKETS_AT_ONCE, _USERS_AT_ONCE = 1 << 17, 1 << 10


@dataclass(frozen=True, kw_only=True)
class Events:
    """The events of some users, flat and in order."""

    owners: Ints
    """Each one's index into those users."""
    baskets: Ints
    places: Ints
    """Indices into `Baskets.items`."""


@dataclass(frozen=True)
class Prefixes:
    """The first `lengths[u]` baskets of each user `u`."""

    baskets: Baskets
    lengths: Ints

    @classmethod
    def whole(cls, baskets: Baskets) -> "Prefixes":
        return cls(baskets, np.diff(baskets.user_offsets))

    def without_last(self, keep: Ints | int = 1) -> "Prefixes":
        """Drops the last basket of each user who has more than `keep`."""
        return Prefixes(self.baskets, self.lengths - (self.lengths > keep))

    def items_of(self, user: int) -> Ints:
        first = self.baskets.user_offsets[user]
        return self.baskets.items_in(range(first, first + self.lengths[user]))

    def next_basket(self, user: int) -> Ints:
        """Returns the items of the first basket that is left out."""
        number = self.baskets.user_offsets[user] + self.lengths[user]
        return self.baskets.items_in(range(number, number + 1)).copy()

    def last_seconds(self, users: Ints) -> Ints:
        return self.baskets.seconds[self.baskets.user_offsets[users] + self.lengths[users] - 1]

    def events(self, users: Ints) -> Events:
        lengths, offsets = self.lengths[users], self.baskets.basket_offsets
        numbers = ranges(self.baskets.user_offsets[users], lengths)
        sizes = offsets[numbers + 1] - offsets[numbers]
        return Events(
            owners=np.repeat(owners_of(lengths), sizes),
            baskets=np.repeat(numbers, sizes),
            places=ranges(offsets[numbers], sizes),
        )

    def user_blocks(self) -> Iterator[Ints]:
        """Yields all users in order, as many at a time as have a block's worth of baskets."""
        offsets = self.baskets.user_offsets
        cuts = offsets.searchsorted(range(0, offsets[-1], _BASKETS_AT_ONCE))
        for start, stop in itertools.pairwise(np.unique([*cuts, len(self.lengths)])):
            yield np.arange(start, stop)
            release_pages()

    def item_counts(self, keys: Ints) -> Ints:
        """Returns how many baskets have each of `keys`, which are all items in ascending order."""
        counts = np.zeros(len(keys), np.int64)
        for events in map(self.events, self.user_blocks()):
            items, times = np.unique(self.baskets.items[events.places], return_counts=True)
            counts[keys.searchsorted(items)] += times
        return counts

    def item_times(self, keys: Ints) -> Ints:
        """Returns the second of each one's latest basket, or `NEVER`."""
        latest = np.full(len(keys), NEVER)
        for events in map(self.events, self.user_blocks()):
            places = places_in(keys, self.baskets.items[events.places])
            np.maximum.at(latest, places, self.baskets.seconds[events.baskets])
        return latest

    def repeats(self) -> float:
        """Returns the share of events whose user has had the item before."""
        distinct = total = 0
        for events in map(self.events, self.user_blocks()):
            items, codes = np.unique(self.baskets.items[events.places], return_inverse=True)
            pairs = np.sort(events.owners * len(items) + codes)
            distinct += int(np.count_nonzero(np.diff(pairs, prepend=-1)))
            total += len(pairs)
        return 1 - distinct / total


def places_in(keys: Ints, some: Ints) -> Ints:
    """Is `keys.searchsorted(some)`, in an order that suits the cache if both are long."""
    distinct, inverse = np.unique(some, return_inverse=True)
    return keys.searchsorted(distinct)[inverse]


def baskets_before(baskets: Baskets, users: Ints, seconds: Ints) -> Ints:
    """Counts each user's baskets that are earlier than the given second, by bisection."""
    counts = np.zeros(len(users), np.int64)
    for span in spans(len(users), _USERS_AT_ONCE):
        firsts, high = baskets.user_offsets[users[span]], baskets.user_offsets[users[span] + 1]
        low = firsts
        while (is_open := low < high).any():
            middle = np.where(is_open, (low + high) // 2, 0)
            is_earlier = baskets.seconds[middle] < seconds[span]
            low = np.where(is_open & is_earlier, middle + 1, low)
            high = np.where(is_open & ~is_earlier, middle, high)
        counts[span] = low - firsts
    return counts
