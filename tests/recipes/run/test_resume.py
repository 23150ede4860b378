"""A run that is stopped goes on in the data where it was, with the bits of one that never was."""

import json
import shutil
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_dynemb.recipes import Recommender
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.settings import RecipeError
from tests.recipes.shop import SMALL, random_shop, written
from tests.recipes.training import metrics_of

SHOP = random_shop([4, 9, 4, 5, 7] * 3)
JOB = "--ranks 2 --microbatches 2 --log-interval 1"


@pytest.fixture(scope="module")
def folder(train, tmp_path_factory):
    """Has a whole run, with dropout, and the same run as SIGTERM on rank 1 left it in step 3."""
    folder = tmp_path_factory.mktemp("resume")
    data = written(SHOP, folder / "shop.csv")
    flags = f"--data {data} {SMALL} {JOB} --steps 6 --validate --eval-interval 2"
    assert train(f"{flags} --out {folder}/whole").results == [0, 0]
    stopped = train(f"{flags} --out {folder}/stopped", signals={(1, 3): signal.SIGTERM})
    assert stopped.results == [signal.SIGTERM] * 2
    assert "Saved after step 3." in stopped.printed
    assert stopped.printed.endswith(f"dynemb train --resume {folder}/stopped\n")
    return folder


@pytest.fixture
def stopped(folder, tmp_path):
    return shutil.copytree(folder / "stopped", tmp_path / "run")


def exported(run):
    dense = {name: w.tolist() for name, w in torch.load(run / "export" / "dense.pt").items()}
    return dense, Recommender(run).recommend(["u1"], 30)


def logged(run, tag):
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    return {event.step: event.value for event in board.Scalars(tag)}


def test_a_run_writes_its_config_metrics_logs_and_plot(folder):
    run = folder / "whole"
    config, metrics = json.loads((run / "config.json").read_text()), metrics_of(run)
    assert (config["version"], config["model"], config["recipe"]["dim"]) == (3, "hstu", 8)
    assert [point["step"] for point in metrics["validation"]] == [2, 4, 6]
    assert metrics["training"][0]["lr"] == 0.02
    assert metrics["training"][3]["lr"] == pytest.approx(0.01)
    assert metrics["result"]["split"] == "validation"
    assert list(metrics["result"]["scores"]) == [
        "HSTU",
        "most popular",
        "own most bought",
        "own, then most popular",
        "co-visitation",
    ]
    for curve, name in [("training", "loss"), ("validation", "ndcg@10")]:
        expected = {point["step"]: point[name] for point in metrics[curve]}
        assert logged(run, f"{curve}/{name}") == pytest.approx(expected)
    for each in (run, folder / "stopped"):
        assert (each / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_after_two_stops_the_run_has_the_same_bits(train, folder, stopped):
    command = f"--resume {stopped} {JOB} --eval-interval 2"
    assert train(command, signals={(0, 4): signal.SIGINT}).results == [signal.SIGINT] * 2
    assert "Resuming after step 4" in train(command).printed
    assert metrics_of(stopped) == metrics_of(folder / "whole")
    assert exported(stopped) == exported(folder / "whole")
    assert logged(stopped, "training/loss") == logged(folder / "whole", "training/loss")


def test_a_killed_run_drops_the_points_after_its_checkpoint(train, folder, stopped):
    shutil.copy(folder / "whole" / "metrics.json", stopped)
    train(f"--resume {stopped} {JOB} --save-interval 2", signals={(0, 5): signal.SIGTERM})
    assert metrics_of(stopped)["training"] == metrics_of(folder / "whole")["training"][:5]


def test_a_finished_run_is_only_evaluated_again(train, folder, tmp_path):
    run = shutil.copytree(folder / "whole", tmp_path / "run")
    printed = train(f"--resume {run} --ranks 1 --top-k 3 --exclude-seen").printed
    assert "Ranking all unseen items" in printed
    assert "loss" not in printed
    assert list(metrics_of(run)["result"]["scores"]) == ["HSTU", "most popular", "co-visitation"]
    assert metrics_of(run)["training"] == metrics_of(folder / "whole")["training"]
    assert exported(run)[0] == exported(folder / "whole")[0]


def test_a_run_moves_between_layouts(train, folder, tmp_path):
    flags = f"--data {folder}/shop.csv {SMALL} {JOB} --steps 6 --dropout 0 --out {tmp_path}"
    train(f"{flags}/still --ranks 1")
    train(f"{flags}/moved --tensor-model-parallel-size 2", signals={(0, 2): signal.SIGTERM})
    train(f"{flags}/moved --pipeline-model-parallel-size 2", signals={(0, 4): signal.SIGTERM})
    train(f"{flags}/moved")
    moved, still = (metrics_of(tmp_path / name)["training"] for name in ("moved", "still"))
    assert moved == [pytest.approx(point, rel=1e-5) for point in still]


def test_other_data_is_refused_on_every_rank(train, stopped, tmp_path):
    other = written(SHOP | {"new": SHOP["u0"]}, tmp_path / "other.csv")
    before = (stopped / "config.json").read_text()
    for message in train(f"--resume {stopped} --data {other}").results:
        assert message.startswith("the data has changed since")
    assert (stopped / "config.json").read_text() == before


def test_a_second_job_is_kept_out(train, stopped):
    with RunFolder(stopped).held():
        for message in train(f"--resume {stopped}").results:
            assert message.startswith("another job is running in")


def test_a_loss_that_diverges_ends_the_run_before_it_is_saved(train, folder, tmp_path):
    flags = f"--data {folder}/shop.csv {SMALL} --steps 9 --lr 1e9 --save-interval 1"
    for message in train(f"{flags} --out {tmp_path}").results:
        assert "is nan at step 2: lower the learning rate" in message
    assert [point["step"] for point in metrics_of(tmp_path)["training"]] == []


def test_a_stopped_run_has_no_export_to_recommend_from(folder):
    with pytest.raises(RecipeError, match="no export yet: finish it with `dynemb train --resume"):
        Recommender(folder / "stopped")
