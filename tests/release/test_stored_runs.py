"""The release's run folders resume and recommend."""

import contextlib
import functools
import signal
import tempfile
from pathlib import Path

import pytest

from tests.cli.commands import output_of
from tests.mcore.conftest import MegatronPools
from tests.recipes.shop import SMALL, random_shop, written
from tests.recipes.training import metrics_of, train_on
from tests.release.stored import unpack

JOB = "--ranks 2 --microbatches 2 --log-interval 1"
DLRM = "--model dlrm --dim 2 --mlp-width 4 --batch-size 4 --steps 3 --held-out-days 1"


def recommended(run):
    """Each item with its name, in order, and its score."""
    lines = output_of("recommend", run, "--user", "u1").splitlines()[1:]
    return [line.split(maxsplit=2)[2] for line in lines], [float(e.split()[1]) for e in lines]


def write(folder):
    data = written(random_shop([4, 9, 4, 5, 7] * 3), folder / "shop.csv")
    hstu = f"--data {data} {SMALL} {JOB} --steps 6 --dropout 0"
    with contextlib.closing(MegatronPools()) as pools, tempfile.TemporaryDirectory() as unkept:
        train = functools.partial(train_on, pools)
        train(f"{hstu} --out {folder}/finished")
        train(f"{hstu} --out {folder}/stopped", signals={(0, 3): signal.SIGTERM})
        # Its export would hold the catalogue of the groceries, so only the stopped run is kept.
        train(f"{DLRM} {JOB} --out {unkept}")
        train(f"{DLRM} {JOB} --out {folder}/dlrm", signals={(0, 1): signal.SIGTERM})
        metrics = {"hstu": metrics_of(folder / "finished"), "dlrm": metrics_of(Path(unkept))}
    return {**metrics, "best": recommended(folder / "finished")}


def assert_ends_alike(run, released):
    metrics = metrics_of(run)
    assert metrics["training"] == [pytest.approx(point, rel=1e-5) for point in released["training"]]
    for name, scores in released["result"]["scores"].items():
        found = metrics["result"]["scores"][name]
        assert {each: found[each] for each in scores} == pytest.approx(scores, rel=1e-4)


def assert_recommends(run, expected):
    (items, scores), (expected_items, expected_scores) = recommended(run), expected["best"]
    assert items == expected_items
    assert scores == pytest.approx(expected_scores, abs=0.0015)  # they are printed to 0.001


def test_a_finished_run_recommends(tmp_path):
    expected = unpack("runs", tmp_path)
    assert_recommends(tmp_path / "finished", expected)


@pytest.mark.parametrize(("run", "step"), [("stopped", 3), ("finished", 6)])
def test_a_run_resumes_and_ends_as_it_did_in_the_release(train, tmp_path, run, step):
    expected = unpack("runs", tmp_path)
    printed = train(f"--resume {tmp_path / run} --data {tmp_path}/shop.csv {JOB}").printed
    assert f"Resuming after step {step}" in printed
    assert_ends_alike(tmp_path / run, expected["hstu"])
    assert_recommends(tmp_path / run, expected)


def test_a_dlrm_run_resumes_when_its_command_is_repeated(train, tmp_path):
    expected = unpack("runs", tmp_path)
    assert "Resuming after step 1" in train(f"{DLRM} {JOB} --out {tmp_path}/dlrm").printed
    assert_ends_alike(tmp_path / "dlrm", expected["dlrm"])
