"""Adds new events to the histories that a run has."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatron_dynemb.recipes.arrays import Ints, find, owners_of, ranges
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.disk_arrays import Spool
from megatron_dynemb.recipes.prefixes import Prefixes, baskets_before

Event = dict[str, Ints]


@dataclass(frozen=True, kw_only=True)
class Merged:
    baskets: Baskets
    learned: Ints
    """For each user, how many baskets come before the first that is still to be learned."""
    repeated: int
    """The new events that were left out, since the histories had them."""


def merged(learned: Prefixes, new: Baskets) -> Merged:
    """An event is known if its user has had its item in the same second.

    So logs may overlap. An event that comes late takes its place in time.

    Args:
        learned: The old histories, and how far the run has trained on each.
    """
    old, theirs = Prefixes.whole(learned.baskets), Prefixes.whole(new)
    names = ["users", "baskets", "seconds", "items", *["actions"] * (new.actions is not None)]
    spools = {name: Spool() for name in names}
    for users in old.user_blocks():
        for name, cells in _flat(old, users).items():
            spools[name].append(cells)
    keys = np.union1d(old.baskets.user_keys, new.user_keys)
    lengths, repeated = np.zeros(len(keys), np.int64), 0
    lengths[keys.searchsorted(old.baskets.user_keys)] = learned.lengths
    for users in theirs.user_blocks():
        events = _flat(theirs, users)
        is_new = ~is_known(old.baskets, events["users"], events["seconds"], events["items"])
        repeated += int((~is_new).sum())
        events = {name: cells[is_new] for name, cells in events.items()}
        events["baskets"] += old.baskets.num_baskets
        for name, cells in events.items():
            spools[name].append(cells)
        its_keys, firsts = np.unique(events["users"], return_index=True)
        had = find(old.baskets.user_keys, its_keys)
        before = baskets_before(old.baskets, had[had >= 0], events["seconds"][firsts][had >= 0] + 1)
        np.minimum.at(lengths, keys.searchsorted(its_keys[had >= 0]), before)
    baskets = Baskets.from_events(**{name: spool.finish() for name, spool in spools.items()})
    return Merged(baskets=baskets, learned=lengths, repeated=repeated)


def continuations(old: Baskets, new: Baskets) -> Baskets:
    """Cuts off the old histories if each user that both have starts with theirs in `new`.

    Without times, only that tells a log that has grown from one that has new events alone.
    """
    before, theirs = Prefixes.whole(old), Prefixes.whole(new)
    spools: dict[str, Spool] = defaultdict(Spool)
    for users in theirs.user_blocks():
        numbers, events = find(old.user_keys, new.user_keys[users]), _flat(theirs, users)
        owners, had = theirs.events(users).owners, before.events(numbers[numbers >= 0])
        lengths = np.bincount(np.flatnonzero(numbers >= 0)[had.owners], minlength=len(users))
        is_old = np.arange(len(owners)) - owners.searchsorted(owners) < lengths[owners]
        if not np.array_equal(events["items"][is_old], old.items[had.places]):
            return new
        for name, cells in events.items():
            spools[name].append(cells[~is_old])
    return Baskets.from_events(**{name: spool.finish() for name, spool in spools.items()})


def _flat(histories: Prefixes, users: Ints) -> Event:
    baskets, events = histories.baskets, histories.events(users)
    flat = {
        "users": baskets.user_keys[users][events.owners],
        "baskets": events.baskets,
        "seconds": baskets.seconds[events.baskets],
        "items": baskets.items[events.places],
    }
    return flat if baskets.actions is None else flat | {"actions": baskets.actions[events.places]}


def is_known(old: Baskets, users: Ints, seconds: Ints, items: Ints) -> NDArray[np.bool_]:
    """Says for each event whether its user has had its item in that second."""
    numbers, is_among = find(old.user_keys, users), np.zeros(len(users), bool)
    had = np.flatnonzero(numbers >= 0)
    moments, of_event = np.unique(np.c_[numbers[had], seconds[had]], axis=0, return_inverse=True)
    starts, ends = (
        old.basket_offsets[
            old.user_offsets[moments[:, 0]]
            + baskets_before(old, moments[:, 0], moments[:, 1] + later)
        ]
        for later in (0, 1)
    )
    theirs = old.items[ranges(starts, ends - starts)]
    keys, codes = np.unique(np.r_[items[had], theirs], return_inverse=True)
    pairs = np.r_[of_event.ravel(), owners_of(ends - starts)] * len(keys) + codes
    is_among[had] = np.isin(pairs[: len(had)], pairs[len(had) :])
    return is_among
