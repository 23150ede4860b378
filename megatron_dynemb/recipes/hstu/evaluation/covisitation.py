"""Counts which items follow each other in histories. It is a baseline, and the model's prior."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron_dynemb.recipes import disk_arrays
from megatron_dynemb.recipes.arrays import Ints, find, offsets_of, ranges
from megatron_dynemb.recipes.disk_arrays import Spool, spans
from megatron_dynemb.recipes.prefixes import Prefixes, places_in

Floats = NDArray[np.float32]
Sums = tuple[Ints, Ints, NDArray[np.float64]]

WINDOW = 10  # the largest distance within a pair, and the number of a user's items that vote
NEIGHBOURS = 100
_BACKWARD, _DECAY = 0.5, 0.8
_EVENTS_AT_ONCE, _USERS_AT_ONCE = 1 << 15, 1 << 7


@dataclass(frozen=True, kw_only=True)
class Votes:
    """Each user's candidates, best first and then by key: `sizes` of them."""

    sizes: Ints
    items: Ints
    votes: Floats

    def of(self, users: Ints) -> "Votes":
        """Selects users by their places here."""
        return self._parts(offsets_of(self.sizes)[users], self.sizes[users])

    def first(self, count: int) -> "Votes":
        return self._parts(offsets_of(self.sizes)[:-1], self.sizes.clip(max=count))

    def lists(self, k: int) -> list[Ints]:
        return [each[:k] for each in np.split(self.items, np.cumsum(self.sizes)[:-1])]

    def _parts(self, starts: Ints, sizes: Ints) -> "Votes":
        pairs = ranges(starts, sizes)
        return Votes(sizes=sizes, items=self.items[pairs], votes=self.votes[pairs])


@dataclass(frozen=True, kw_only=True)
class CoVisitation:
    """An item `a` that comes `d` events before `b` adds `d^-0.5` to (a, b), and half to (b, a).

    The sums are divided by `count(a)^0.5 * count(b)^0.25`, and each item keeps its best neighbours.
    The items of a basket are in a random order. An item's code is its index in `keys`.
    """

    keys: Ints
    counts: Ints
    offsets: Ints
    neighbours: NDArray[np.int32]
    weights: Floats

    @classmethod
    def count(cls, history: Prefixes, keys: Ints) -> "CoVisitation":
        """`keys` has all items, in ascending order. Memory does not grow with the events."""
        counts, sizes = history.item_counts(keys), np.zeros(len(keys), np.int64)
        neighbours, weights = Spool(np.int32), Spool(np.float32)
        for a, b, sums in _Pairs(history, keys, counts).by_first_item():
            a, b, best = _best(a, b, sums / (counts[a] ** 0.5 * counts[b] ** 0.25), NEIGHBOURS)
            np.add.at(sizes, a, 1)
            neighbours.append(b)
            weights.append(best)
        return cls(
            keys=keys,
            counts=counts,
            offsets=offsets_of(sizes),
            neighbours=neighbours.finish(),
            weights=weights.finish(),
        )

    def votes(self, history: Prefixes, users: Ints, count: int, *, new: bool) -> Votes:
        """Returns up to `count` candidates for each user. `new` skips the user's own items."""
        some = spans(len(users), _USERS_AT_ONCE) if len(users) else [slice(0)]
        parts = [self._votes(history, users[each], count, new) for each in some]
        sizes, items, votes = map(np.concatenate, zip(*parts, strict=True))
        return Votes(sizes=sizes, items=items, votes=votes)

    def _votes(
        self, history: Prefixes, users: Ints, count: int, new: bool
    ) -> tuple[Ints, Ints, Floats]:
        owners, items = _in_order(history, users)
        ages = owners.searchsorted(owners, "right") - 1 - np.arange(len(owners))
        matters = (ages < WINDOW) | new
        owners, ages, own = owners[matters], ages[matters], find(self.keys, items[matters])
        events = np.flatnonzero((ages < WINDOW) & (own >= 0))
        firsts, lasts = self.offsets[own[events]], self.offsets[own[events] + 1]
        pairs, of_pair = ranges(firsts, lasts - firsts), np.repeat(events, lasts - firsts)
        rows, codes = owners[of_pair], self.neighbours[pairs].astype(np.int64)
        votes = self.weights[pairs].astype(np.float64) * _DECAY ** ages[of_pair]
        if new:  # a veto
            rows, codes = np.r_[rows, owners[own >= 0]], np.r_[codes, own[own >= 0]]
            votes = np.r_[votes, np.full(len(rows) - len(votes), -np.inf)]
        rows, codes, votes = _summed(rows, codes, votes)
        rows, codes, best = _best(rows[votes > 0], codes[votes > 0], votes[votes > 0], count)
        return np.bincount(rows, minlength=len(users)), self.keys[codes], best


class _Pairs:
    """Sums the weights of the pairs of items that are close in a history."""

    def __init__(self, history: Prefixes, keys: Ints, counts: Ints) -> None:
        codes, reach = Spool(np.int32), Spool(np.int8, (2,))
        for users in history.user_blocks():
            owners, items = _in_order(history, users)
            codes.append(places_in(keys, items))
            here = np.arange(len(owners))
            starts, ends = offsets_of(np.bincount(owners))[[owners, owners + 1]]
            reach.append(np.stack([here - starts, ends - 1 - here], 1).clip(max=WINDOW))
        self._codes, self._reach = codes.finish(), reach.finish()
        """For each event, its item, and how many of its user's events lie before and after it."""
        size = max(_EVENTS_AT_ONCE, len(self._codes) >> 15)
        cuts = np.cumsum(counts).searchsorted(range(size, len(self._codes), size))
        self._splitters = np.unique(cuts)

    def by_first_item(self) -> Iterator[Sums]:
        """Yields the sums of one range of first items after another."""
        columns = disk_arrays.numbered(len(self._codes)), self._reach
        for events, reach in disk_arrays.partitioned(self._codes, self._splitters, columns):
            sums: Sums = np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0)
            for start in range(0, len(events), 2 * _EVENTS_AT_ONCE):  # for a very popular item
                some = slice(start, start + 2 * _EVENTS_AT_ONCE)
                a, b, weights = self._of(events[some], reach[some])
                sums = _summed(np.r_[sums[0], a], np.r_[sums[1], b], np.r_[sums[2], weights])
            yield sums

    def _of(self, events: Ints, reach: Ints) -> Sums:
        distances = np.r_[-WINDOW:0, 1 : WINDOW + 1]
        weights = np.abs(distances) ** -0.5 * np.where(distances < 0, _BACKWARD, 1)
        rows, columns = np.nonzero((-reach[:, :1] <= distances) & (distances <= reach[:, 1:]))
        others = self._codes[events[rows] + distances[columns]]
        return self._codes[events][rows], others, weights[columns]


def _in_order(history: Prefixes, users: Ints) -> tuple[Ints, Ints]:
    """Returns each event's index into `users` and its item. A hash shuffles each basket."""
    events = history.events(users)
    items, seconds = history.baskets.items[events.places], history.baskets.seconds[events.baskets]
    mixed = (items + seconds * 0x2545F4914F6CDD1D) * 0x5851F42D4C957F2D
    mixed = (mixed ^ (mixed >> 32)) * 0x5851F42D4C957F2D
    opens = (np.diff(events.baskets, prepend=-1) != 0) | (np.diff(events.owners, prepend=-1) != 0)
    order = ((np.cumsum(opens) << 31) + ((mixed >> 33) & (2**31 - 1))).argsort(kind="stable")
    return events.owners, items[order]


def _summed(rows: Ints, codes: Ints, values: NDArray[np.float64]) -> Sums:
    """Returns the distinct pairs of a row and an item in ascending order, with their sums."""
    pairs, indices = np.unique((rows << 32) + codes, return_inverse=True)
    sums = np.bincount(indices, values, len(pairs)).astype(np.float64, copy=False)
    return pairs >> 32, pairs & (2**32 - 1), sums


def _best(
    rows: Ints, codes: Ints, values: NDArray[np.float64], count: int
) -> tuple[Ints, Ints, Floats]:
    """Keeps the `count` largest positive values of each row. Ties keep their order."""
    rounded = values.astype(np.float32)
    # A positive float's bits sort as it does, and one sort of integers is much faster than two.
    order = ((rows << 32) - rounded.view(np.int32)).argsort(kind="stable")
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    kept = order[places < count]
    return rows[kept], codes[kept], rounded[kept]
