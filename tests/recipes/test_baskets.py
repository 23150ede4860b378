"""Grouping events into baskets, and holding the last one out."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_dynemb.recipes import baskets as module
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.logs import Columns, read_log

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


def test_a_validation_split_never_holds_the_test_basket():
    baskets = grouped(EVENTS)
    assert [target.tolist() for target in baskets.split().targets] == [[8], [1, 2]]
    split = baskets.split(validate=True)
    assert [target.tolist() for target in split.targets] == [[6]]
    assert split.history.user_keys[split.users].tolist() == [70]
    assert not {8, 2} & set(split.history.items)


def test_targets_without_seen_items():
    split = grouped([*EVENTS, (-4, 6, 600, 3)]).split().without_seen()
    assert split.users.tolist() == [1, 2]
    assert [target.tolist() for target in split.targets] == [[8], [2]]


def test_users_are_found_by_key():
    baskets = grouped(EVENTS)
    assert [baskets.user_number(key) for key in (-4, 70, 80)] == [0, 1, 2]
    for key in (0, 81):
        with pytest.raises(KeyError):
            baskets.user_number(key)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (Columns(), [[4], [2, 3], [1]]),
        (Columns(same_time_is_basket=False), [[4], [3], [2], [1]]),
        (Columns(basket="order"), [[2, 4], [1, 3]]),
    ],
)
def test_baskets_of_a_log(tmp_path, columns, expected):
    path = tmp_path / "log.csv"
    path.write_text("user,item,time,order\n9,3,5.1,a\n9,2,5.1,b\n9,1,5.2,a\n9,4,5,b\n")
    baskets = Baskets.from_log(read_log(path, columns))
    assert listed(baskets) == [[(5, items) for items in expected]]
    assert baskets.user_keys.tolist() == [9] and baskets.actions is None


def test_actions_of_a_log_follow_their_items_through_a_split(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("user,item,time,rating\n1,8,1,3\n1,7,1,4\n1,9,2,5\n2,9,1,2\n")
    history = Baskets.from_log(read_log(path)).split().history
    assert (history.items.tolist(), history.actions.tolist()) == ([7, 8, 9], [4, 3, 2])


keys = st.sampled_from([LOWEST, -1, 0, 5, 6, HIGHEST])


@given(st.lists(st.tuples(keys, keys, st.integers(-2, 2), keys), max_size=40))
def test_blocks_of_users_give_what_dicts_give(events):
    found = {}
    for action, (user, basket, seconds, item) in sorted(enumerate(events), key=lambda e: e[1][2]):
        found.setdefault(user, {}).setdefault(basket, (seconds, basket, {}))[2][item] = action
    expected = [sorted(found[user].values()) for user in sorted(found)]

    users, baskets, seconds, items = np.array(events, dtype=np.int64).reshape(-1, 4).T
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_BLOCK_EVENTS", 4)
        log = Baskets.from_events(
            users=users,
            baskets=baskets,
            seconds=seconds,
            items=items,
            actions=np.arange(len(users)),
        )
    assert log.user_keys.tolist() == sorted(found)
    assert listed(log) == [[(time, sorted(bag)) for time, _, bag in user] for user in expected]
    assert log.actions.tolist() == [
        bag[item] for user in expected for _, _, bag in user for item in sorted(bag)
    ]
