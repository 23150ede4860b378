"""Microbatches, negatives and the order of training."""

import dataclasses

import numpy as np
import pytest

from megatron_dynemb.recipes.batches import NegativeSampler, collate, training_steps
from megatron_dynemb.recipes.config import ModelConfig, TrainConfig
from tests.recipes.logs import log_of, random_users

CONFIG = TrainConfig(model=ModelConfig(max_baskets=4), steps=3, batch_size=7, negatives=5)
LOG = log_of(random_users([1, 2, 3, 4, 5, 6, 9, 9, 1]))


def test_collate_pads_at_the_end():
    log = log_of([[[5], [-1, 7], [7]], [[9], [3]]])
    histories = collate(log, [range(3), range(4, 5)])
    assert histories.items.tolist() == [5, -1, 7, 7, 3]
    assert histories.offsets.tolist() == [0, 1, 3, 4, 5, 5, 5]
    assert histories.seconds_BT.tolist() == [[0, 100, 1600], [200, 0, 0]]
    assert histories.lengths_B.tolist() == [3, 1]
    assert histories.own_BU.tolist() == [[-1, 5, 7], [3, 3, 3]]
    assert histories.is_own_BU.tolist() == [[True, True, True], [True, False, False]]
    assert histories.bought_BTU.tolist() == [
        [[0, 1, 0], [1, 0, 1], [0, 0, 1]],
        [[1, 0, 0], [0, 0, 0], [0, 0, 0]],
    ]


def test_negatives_come_as_often_as_they_claim():
    log = log_of([[[7]] * 9 + [[-3]] * 4 + [[0]]])
    negatives = NegativeSampler(log, power=0.5).draw(60_000, np.random.default_rng(0))
    for item, expected in [(7, 30_000), (-3, 20_000), (0, 10_000)]:
        claims = negatives.log_expected_N[negatives.items_N == item].exp()
        assert len(claims) == pytest.approx(expected, rel=0.03)
        np.testing.assert_allclose(claims, expected, rtol=1e-5)


def contents(config, ranks):
    """For each step, its histories over all ranks, and the distinct lists of negatives."""
    steps = [([], set()) for _ in range(config.steps)]
    for rank in range(ranks):
        shares = training_steps(LOG, config, rank=rank, ranks=ranks)
        for (windows, drawn), microbatches in zip(steps, shares, strict=True):
            assert len(microbatches) == config.microbatches
            for histories, negatives in microbatches:
                drawn.add(tuple(negatives.items_N.tolist()))
                for seconds, length in zip(histories.seconds_BT, histories.lengths_B, strict=True):
                    windows.append(seconds[:length].tolist())
    return [(sorted(windows), drawn) for windows, drawn in steps]


@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 4), (2, 3), (3, 2), (3, 4)])
def test_a_step_is_the_same_in_any_layout(ranks, microbatches):
    expected = contents(dataclasses.replace(CONFIG, microbatches=1), ranks=1)
    assert contents(dataclasses.replace(CONFIG, microbatches=microbatches), ranks) == expected


def test_a_pass_holds_every_user_with_something_to_predict_once():
    for windows, _ in contents(CONFIG, ranks=1):
        assert sorted(len(window) for window in windows) == [2, 3, 4, 4, 4, 4, 4]


def test_the_seed_changes_the_draws():
    assert contents(dataclasses.replace(CONFIG, seed=1), ranks=1) != contents(CONFIG, ranks=1)


@pytest.mark.timeout(20)
def test_a_log_with_nothing_to_predict_is_refused():
    with pytest.raises(ValueError, match="two baskets"):
        next(training_steps(log_of([[[1]], [[2]]]), CONFIG, rank=0, ranks=1))
