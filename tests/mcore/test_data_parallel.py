"""Ranks, microbatches and the choice of optimizer change nothing but rounding."""

import pytest

import megatron_dynemb as de
from tests.mcore.cases import EPS, Case, Feature, each
from tests.mcore.job import train
from tests.mcore.twin import assert_matches

RULES = {
    "inherited": None,
    "sgd": de.SGD(lr=2.0, weight_decay=0.01),
    "adam": de.Adam(lr=0.05, betas=(0.7, 0.9), eps=EPS, weight_decay=0.3),
    "adagrad": de.Adagrad(lr=0.1, eps=EPS, weight_decay=0.001),
    "row_wise_adagrad": de.RowWiseAdagrad(lr=0.1, initial_accumulator_value=1e-5),
}


@pytest.mark.parametrize("microbatches", [1, 4])
@pytest.mark.parametrize("dp", [1, 2, 3])
def test_every_optimizer_reaches_the_oracle(megatron, dp, microbatches):
    case = Case(
        dp=dp,
        microbatches=microbatches,
        tables={name: {"optimizer": rule} for name, rule in RULES.items()},
        features=tuple(Feature(name, i % 4, bag=i == 2) for i, name in enumerate(RULES)),
    )
    assert_matches(case, megatron(dp).run(train, case))


@each(
    {
        "changing_microbatches": Case(dp=2, microbatches=(4, 1, 2, 6, 3)),
        "3_and_500_tokens": Case(dp=2, tokens=(3, 500), length=24),
        "a_rank_without_tokens": Case(dp=2, tokens=(0, 50)),
        "ranks_that_own_no_key": Case(dp=3, num_keys=1),
    }
)
def test_uneven_work_reaches_the_oracle(megatron, case):
    assert_matches(case, megatron(case.ranks).run(train, case))
