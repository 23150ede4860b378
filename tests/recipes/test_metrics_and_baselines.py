"""The metrics and the baselines, on cases small enough to work out here."""

import numpy as np
import pytest

from megatron_dynemb.recipes.baselines import most_popular, own_most_bought
from megatron_dynemb.recipes.metrics import measure
from tests.recipes.logs import log_of

# In how many baskets: item 9 in four, items 2 and 5 in three, items 1 and 7 in one.
HISTORY = log_of([[[7], [5, 9], [1, 5]], [[2, 9], [2, 9], [2, 5]], [[9]]])


def arrays(lists):
    return [np.array(each) for each in lists]


def test_metrics_are_means_over_users():
    recommended = arrays([[1, 2], [1, 2], [1, 2], [9]])
    targets = arrays([[1, 2, 3, 4, 5], [2], [3, 4], [8, 9]])
    metrics = measure(recommended, targets)
    assert metrics.hit == 3 / 4
    assert metrics.recall == pytest.approx((2 / 5 + 1 + 0 + 1 / 2) / 4)


def test_a_user_without_a_list_is_an_error():
    with pytest.raises(ValueError):
        measure(arrays([[1]]), arrays([[1], [2]]))


def test_most_popular_counts_everyone_and_gives_ties_to_the_lower_id():
    lists = most_popular(HISTORY, np.array([0, 2]), 4)
    assert [each.tolist() for each in lists] == [[9, 2, 5, 1], [9, 2, 5, 1]]


def test_own_most_bought_counts_one_user_and_gives_ties_to_the_first_bought():
    lists = own_most_bought(HISTORY, np.array([1, 0, 2]), 3)
    assert [each.tolist() for each in lists] == [[2, 9, 5], [5, 7, 9], [9]]
