"""The recipe under Megatron: the layout changes only rounding."""

import numpy as np
import pytest
import torch

from tests.recipes.shop import SMALL, random_shop, written
from tests.recipes.training import metrics_of

ONE = "--ranks 1 --microbatches 1"
LAYOUTS = {
    "DP 2": "--ranks 2 --microbatches 3",
    "TP 2": "--ranks 2 --microbatches 2 --tensor-model-parallel-size 2",
    "PP 2": "--ranks 2 --microbatches 3 --pipeline-model-parallel-size 2",
}
SHOP = random_shop([3, 9, 4, 5, 7] * 3)


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    """Trains with these flags, once, and gives the run's folder."""
    data, runs = written(SHOP, tmp_path_factory.mktemp("layouts") / "shop.csv"), {}
    common = f"--data {data} {SMALL} --steps 6 --log-interval 1 --dropout 0 --clip-grad 0.5"

    def run(flags):
        if flags not in runs:
            runs[flags] = data.with_name(str(len(runs)))
            assert not any(train(f"{common} --out {runs[flags]} {flags}").results)
        return runs[flags]

    return run


def curve(folder):
    return np.array([(each["loss"], each["grad_norm"]) for each in metrics_of(folder)["training"]])


def dense(folder):
    return torch.load(folder / "export" / "dense.pt")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_losses_norms_weights_and_metrics_are_those_of_one_rank(run, layout):
    found, expected = run(LAYOUTS[layout]), run(ONE)
    assert len(curve(expected)) == 6
    assert (curve(expected)[:, 1] > 0.5).all(), "the clip should act in every step"
    np.testing.assert_allclose(curve(found), curve(expected), rtol=1e-5)
    torch.testing.assert_close(dense(found), dense(expected), rtol=0, atol=1e-4)
    assert metrics_of(found)["result"] == metrics_of(expected)["result"]


def test_tensor_parallel_ranks_drop_what_one_rank_drops(run):
    dropout = "--microbatches 2 --dropout 0.3 --block-dropout 0.3"
    found, expected = run(f"{LAYOUTS['TP 2']} {dropout}"), run(f"{ONE} {dropout}")
    np.testing.assert_allclose(curve(found), curve(expected), rtol=1e-5)
    assert not np.allclose(curve(expected), curve(run(ONE)), rtol=1e-2)


@pytest.mark.parametrize("layout", ["TP 2", "PP 2"])
def test_bf16_follows_float32(run, layout):
    found = run(f"{LAYOUTS[layout]} --bf16")
    assert {weight.dtype for weight in dense(found).values()} == {torch.bfloat16}
    precision = torch.finfo(torch.bfloat16).eps
    np.testing.assert_allclose(curve(found)[:, 0], curve(run(ONE))[:, 0], rtol=precision)


@pytest.mark.parametrize("lengths", [[3], [3, 5, 4] * 50])
def test_ranks_share_the_evaluation_of_few_users_or_many(train, lengths, tmp_path):
    data = written(random_shop(lengths), tmp_path / "shop.csv")
    train(f"--data {data} {SMALL} --steps 2 --out {tmp_path}/run --ranks 2 --microbatches 4")
    expected = metrics_of(tmp_path / "run")["result"]
    train(f"--resume {tmp_path}/run {ONE}")
    assert metrics_of(tmp_path / "run")["result"] == expected
