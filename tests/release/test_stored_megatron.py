"""The release's Megatron checkpoints load into any layout, and training goes on from them."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.mcore.conftest import MegatronPools
from tests.mcore.test_checkpoints import Saving, case_of
from tests.release.stored import contents, joined, roughly, unpack

SHARDED_ROUTES = "stock", "streaming"
"""Megatron's `dist_checkpointing` with the tables as sharded objects, and `mcore.save`."""


def now_and_later(job):
    return contents(*job.modules), contents(*job.run(2).modules)


def save(folder):
    os.chdir(folder)  # torch stores the path that it is given
    job = Saving(case_of(dp=2)).run(2)
    for route in SHARDED_ROUTES:
        job.save(route, Path(route))
    plain = [each.state_dict() for each in (job.chunks[0], job.optimizer, job.scheduler)]
    torch.save(plain, f"plain-{dist.get_rank()}.pt")
    return now_and_later(job)


def write(folder):
    with contextlib.closing(MegatronPools()) as megatron:
        return list(map(joined, zip(*megatron(2).run(save, folder), strict=True)))


def load(folder, route, case):
    job = Saving(case)
    if route in SHARDED_ROUTES:
        job.load(route, folder / route)
    else:
        states = torch.load(folder / f"plain-{dist.get_rank()}.pt", weights_only=True)
        for target, state in zip(
            (job.chunks[0], job.optimizer, job.scheduler), states, strict=True
        ):
            target.load_state_dict(state)
    return now_and_later(job.skip(2))


@pytest.mark.parametrize(
    ("route", "layout"),
    [("plain", "dp"), *((route, layout) for route in SHARDED_ROUTES for layout in ("dp", "tp"))],
)
def test_rows_scores_state_and_candidates_come_back(megatron, tmp_path, route, layout):
    saved, trained = unpack("megatron", tmp_path)
    results = megatron(2).run(load, tmp_path, route, case_of(**{layout: 2}))
    loaded, resumed = map(joined, zip(*results, strict=True))
    assert loaded == saved
    assert resumed == roughly(trained)
