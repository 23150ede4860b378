"""The release's state dicts load, and training goes on from them as it did in the release."""

import contextlib

import pytest
import torch

from tests.checkpoint.scenario import Run
from tests.ranks import RankPools
from tests.release.stored import contents, joined, roughly, unpack
from tests.workload import rank_and_world


def file_of(folder, written_by):
    return folder / f"{rank_and_world()[0] % written_by}-of-{written_by}.pt"


def now_and_later(run):
    return contents(run.model), contents(run.train(4, 7).model)


def save(folder, size):
    run = Run().train(0, 2).track_changes().train(2, 4)
    torch.save([each.state_dict() for each in (run.model, *run.trainers)], file_of(folder, size))
    return now_and_later(run)


def write(folder):
    with contextlib.closing(RankPools()) as ranks:
        found = {size: ranks(size).run(save, folder, size) for size in (1, 2)}
    return {size: list(map(joined, zip(*each, strict=True))) for size, each in found.items()}


def load(folder, written_by):
    run, states = Run(seed=1), torch.load(file_of(folder, written_by), weights_only=True)
    for target, state in zip((run.model, *run.trainers), states, strict=True):
        target.load_state_dict(state)
    return now_and_later(run)


@pytest.mark.parametrize(("written_by", "size"), [(1, 1), (1, 3), (2, 2)])
def test_rows_scores_state_and_candidates_come_back(ranks, tmp_path, written_by, size):
    saved, trained = unpack("state_dicts", tmp_path)[str(written_by)]
    loaded, resumed = map(joined, zip(*ranks(size).run(load, tmp_path, written_by), strict=True))
    assert loaded == saved
    assert resumed == roughly(trained) != saved
