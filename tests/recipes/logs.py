"""Small purchase logs for the recipe's tests."""

import numpy as np

from megatron_dynemb.recipes.baskets import Baskets


def log_of(users):
    """From each user's list of baskets. The gaps in time grow from minutes to days."""
    events = [
        (user, t, 100 * (user + 1) * t**4, item)
        for user, baskets in enumerate(users)
        for t, basket in enumerate(baskets)
        for item in basket
    ]
    users, baskets, seconds, items = np.array(events, dtype=np.int64).T
    return Baskets.from_events(users=users, baskets=baskets, seconds=seconds, items=items)


def random_users(lengths, *, num_items=30, seed=0):
    """Users with these numbers of baskets, whose item ids come from the whole int64 range."""
    rng = np.random.default_rng(seed)
    ids = np.append(rng.integers(-(2**63), 2**63 - 1, num_items - 2), [0, -1])
    return [
        [rng.choice(ids, rng.integers(1, 5), replace=False).tolist() for _ in range(length)]
        for length in lengths
    ]
