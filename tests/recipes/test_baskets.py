"""Grouping events into baskets, and holding the last one out."""

import numpy as np

from megatron_dynemb.recipes.baskets import Baskets

LOWEST, HIGHEST = -(2**63), 2**63 - 1
# (user, basket, seconds, item). Basket ids run against time, and two users share basket id 5.
EVENTS = [
    (70, 9, 100, 3),
    (70, 9, 100, LOWEST),
    (70, 9, 100, 3),
    (70, 5, 200, HIGHEST),
    (70, 5, 900, 4),
    (70, 2, 300, 8),
    (70, 1, 300, 6),
    (-4, 5, 500, 3),
    (80, 7, 50, 1),
    (80, 8, 60, 2),
    (80, 8, 60, 1),
]


def grouped(events):
    users, baskets, seconds, items = np.array(events, dtype=np.int64).T
    return Baskets.from_events(users=users, baskets=baskets, seconds=seconds, items=items)


def listed(log):
    return [
        [(log.seconds[b], log.items_in(range(b, b + 1)).tolist()) for b in log.of_user(user)]
        for user in range(log.num_users)
    ]


def test_events_in_any_order_become_sets_in_time_order():
    rng = np.random.default_rng(0)
    for _ in range(10):
        assert listed(grouped([EVENTS[i] for i in rng.permutation(len(EVENTS))])) == [
            [(500, [3])],
            [(100, [LOWEST, 3]), (200, [4, HIGHEST]), (300, [6]), (300, [8])],
            [(50, [1]), (60, [1, 2])],
        ]


def test_the_last_basket_leaves_the_history_unless_it_is_the_only_one():
    split = grouped(EVENTS).hold_out_last()
    assert split.users.tolist() == [1, 2]
    assert [target.tolist() for target in split.targets] == [[8], [1, 2]]
    assert listed(split.history) == [
        [(500, [3])],
        [(100, [LOWEST, 3]), (200, [4, HIGHEST]), (300, [6])],
        [(50, [1])],
    ]


def test_holding_out_twice_gives_the_second_last_basket():
    split = grouped(EVENTS).hold_out_last().history.hold_out_last()
    assert split.users.tolist() == [1]
    assert [target.tolist() for target in split.targets] == [[6]]
    assert sorted(split.history.items) == [LOWEST, 1, 3, 3, 4, HIGHEST]
