"""A run of the recipe that is stopped goes on with the bits of one that never was."""

import dataclasses
import functools
import pickle

import pytest
import torch.distributed as dist

from megatron_dynemb import cli
from megatron_dynemb.checkpoint import Checkpoint
from megatron_dynemb.cli.ranks import run_on_ranks
from megatron_dynemb.recipes.config import ModelConfig, TrainConfig
from tests.checkpoint.scenario import merged, snapshot
from tests.recipes.logs import log_of, random_users

MODEL = ModelConfig(dim=16, blocks=1, max_baskets=6, dropout=0.5)
CONFIG = TrainConfig(model=MODEL, steps=5, batch_size=16, microbatches=1, negatives=16)


class Stop(Exception):
    pass


def train(checkpoint=None, stop_after=None):
    from megatron_dynemb.recipes import training

    def on_step(result):
        steps.append(result)
        if result.step == stop_after:
            raise Stop

    steps, history = [], log_of(random_users([3, 9, 4, 5, 7] * 6))
    config = dataclasses.replace(CONFIG, checkpoint=checkpoint and str(checkpoint), save_interval=2)
    try:
        return steps, merged([snapshot(training.train(history, config, on_step))])["items", "rows"]
    except Stop:
        return steps, None


def rank_main(folder):
    from megatron.core import parallel_state

    from megatron_dynemb import mcore

    mcore.enable_cpu()
    parallel_state.initialize_model_parallel()
    if dist.get_world_size() == 2:
        train(folder / "same", stop_after=3)
        train(folder / "fewer", stop_after=3)
        results = train(), train(folder / "same"), train(folder / "same")
    else:
        results = train(folder / "fewer")
    if dist.get_rank() == 0:
        (folder / str(dist.get_world_size())).write_bytes(pickle.dumps(results))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    for ranks in (2, 1):
        run_on_ranks(functools.partial(rank_main, folder), ranks=ranks)
    return folder


def test_resuming_gives_the_same_losses_and_rows(folder):
    (steps, rows), resumed, finished = pickle.loads((folder / "2").read_bytes())
    assert resumed == (steps[2:], rows)
    assert finished == ([], rows)


def test_fewer_ranks_finish_the_run(folder):
    steps, _ = pickle.loads((folder / "1").read_bytes())
    assert [step.step for step in steps] == [3, 4, 5]
    fewer, same = (Checkpoint(folder / name).table("items") for name in ("fewer", "same"))
    assert (fewer.rows, fewer.saved.optimizer) == (same.rows, same.saved.optimizer)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--checkpoint @/same", 1, "is of a run with model="),
        ("--checkpoint @/1", 2, "cannot save in"),
        ("--save-interval 5", 2, "needs --checkpoint"),
    ],
)
def test_the_command_refuses_before_it_starts_ranks(folder, capsys, flags, status, cause):
    assert cli.main(["train", *flags.replace("@", str(folder)).split()]) == status
    assert cause in capsys.readouterr().err
