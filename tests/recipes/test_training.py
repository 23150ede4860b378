"""Training through Megatron. Each set of ranks starts once and runs all of its cases."""

import contextlib
import dataclasses
import functools
import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist

from megatron_dynemb.cli.ranks import run_on_ranks
from megatron_dynemb.recipes.config import ModelConfig, TrainConfig
from tests.recipes.logs import log_of, random_users

MODEL = ModelConfig(dim=16, blocks=1, max_baskets=6, dropout=0.0, table_lr=0.03)
CONFIG = TrainConfig(model=MODEL, steps=5, batch_size=16, microbatches=1, negatives=16, lr=0.02)
# 65 users: on 2 ranks, one of them has nobody in the last batch of the ranking.
USERS = random_users([3, 9, 4, 5, 7] * 13)
# Everyone walks a part of one ring of items and never rebuys, so counting is of no use.
RING = [[[10**12 * ((start + t) % 24)] for t in range(5)] for start in range(24)]


def trained(users, config):
    from megatron_dynemb.recipes.ranking import recommend
    from megatron_dynemb.recipes.training import train

    split, steps = log_of(users).hold_out_last(), []
    model = train(split.history, config, steps.append)
    return {
        "curve": np.array([(step.loss, step.grad_norm) for step in steps]),
        "best": np.array(recommend(model, split.history, split.users, 1))[:, 0],
        "rows": model.items.num_rows(),
    }


def job_outputs(*, replaced_baskets, validate):
    """What the job recommends and prints, when every user's latest baskets are replaced."""
    from megatron.core import parallel_state

    from megatron_dynemb.recipes import job

    parallel_state.destroy_model_parallel()
    users = [
        baskets[: len(baskets) - replaced_baskets] + [[77]] * replaced_baskets for baskets in USERS
    ]
    with (
        mock.patch.object(job.complete_journey, "load", lambda: log_of(users)),
        mock.patch.object(job, "measure", wraps=job.measure) as measure,
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        job.run(dataclasses.replace(CONFIG, steps=2, validate=validate))
    lists = [[top.tolist() for top in call.args[0]] for call in measure.call_args_list]
    targets = [target.tolist() for target in measure.call_args.args[1]]
    return {"lists": lists, "targets": targets, "printed": printed.getvalue()}


def one_rank_cases():
    results = {"plain": trained(USERS, CONFIG)}
    for replaced, validate in [(0, False), (1, False), (2, False), (0, True), (2, True)]:
        results[replaced, validate] = job_outputs(replaced_baskets=replaced, validate=validate)
    return results


def two_rank_cases():
    dropping = dataclasses.replace(CONFIG, model=dataclasses.replace(MODEL, dropout=0.5), steps=2)
    return {
        "plain": trained(USERS, dataclasses.replace(CONFIG, microbatches=4)),
        "dropout": [trained(USERS, dataclasses.replace(dropping, seed=s)) for s in (0, 0, 1)],
        "ring": trained(RING, dataclasses.replace(CONFIG, steps=60)),
    }


def rank_main(cases, path):
    from megatron.core import parallel_state

    from megatron_dynemb import mcore

    mcore.enable_cpu()
    parallel_state.initialize_model_parallel()
    results = cases()
    if dist.get_rank() == 0:
        path.write_bytes(pickle.dumps(results))


def results_of(cases, ranks, folder):
    run_on_ranks(functools.partial(rank_main, cases, folder / "results"), ranks=ranks)
    return pickle.loads((folder / "results").read_bytes())


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    return results_of(one_rank_cases, 1, tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return results_of(two_rank_cases, 2, tmp_path_factory.mktemp("two"))


def test_ranks_and_microbatches_change_only_rounding(one_rank, two_ranks):
    np.testing.assert_allclose(two_ranks["plain"]["curve"], one_rank["plain"]["curve"], rtol=1e-3)
    np.testing.assert_array_equal(two_ranks["plain"]["best"], one_rank["plain"]["best"])


def test_a_seed_repeats_bit_for_bit(two_ranks):
    first, again, other_seed = (run["curve"].tolist() for run in two_ranks["dropout"])
    assert first == again
    assert first != other_seed


def test_it_learns_what_follows_an_item(two_ranks):
    ring = two_ranks["ring"]
    assert ring["rows"] == 24
    assert ring["best"].tolist() == [baskets[-1][0] for baskets in RING]
    assert ring["curve"][-1, 0] < 0.2


def test_the_last_basket_changes_no_recommendation(one_rank):
    assert one_rank[1, False]["targets"] == [[77]] * len(USERS)
    assert one_rank[1, False]["lists"] == one_rank[0, False]["lists"]
    assert one_rank[2, False]["lists"] != one_rank[0, False]["lists"]


def test_validation_sees_neither_of_the_last_two_baskets(one_rank):
    assert one_rank[0, True]["targets"] == [sorted(baskets[-2]) for baskets in USERS]
    assert one_rank[2, True]["lists"] == one_rank[0, True]["lists"]
    assert "second-last basket" in one_rank[0, True]["printed"]
