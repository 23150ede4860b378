"""Megatron's in-process restart destroys all process groups, and sets the job up again."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

import megatron_dynemb as de
from megatron_dynemb.nn import step_guard
from tests import devices
from tests.mcore import groups
from tests.mcore.cases import STEPS
from tests.mcore.job import prepare_rank
from tests.mcore.test_checkpoints import TABLES, Saving, case_of, everything
from tests.ranks import Ranks


def restart(store):
    """The ranks come back in another order, as they do when spare ones step in."""
    backend, rank, size = dist.get_backend(), dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    parallel_state.destroy_model_parallel()
    groups.forget_groups()
    gc.collect()
    dist.init_process_group(backend, f"file://{store}", world_size=size, rank=size - 1 - rank)


def resume_after_a_restart(case, folder):
    prepare_rank()
    failed = Saving(case).run(2)
    failed.save("streaming", folder / "checkpoint")
    unbroken = failed.run(STEPS - 2).snapshot()
    restart(folder / "store")
    resumed = Saving(case).load("streaming", folder / "checkpoint").skip(2).run(STEPS - 2)
    resumed.save("streaming", folder / "checkpoint")
    return unbroken, resumed.snapshot()


def on_two_fresh_ranks(function, *args):
    devices.require_a_gpu_each(2)
    with contextlib.closing(Ranks(2)) as ranks:
        return ranks.run(function, *args)


@pytest.mark.parametrize("shared_memory", [False, True])
def test_a_restarted_job_has_the_bits_of_one_that_never_failed(tmp_path, shared_memory):
    exchange = de.Exchange(shared_memory=shared_memory)
    case = case_of(
        dp=2, tables={name: {**each, "exchange": exchange} for name, each in TABLES.items()}
    )
    unbroken, resumed = zip(
        *on_two_fresh_ranks(resume_after_a_restart, case, tmp_path), strict=True
    )
    assert everything(resumed) == everything(unbroken)


def fail_before_the_first_update(folder):
    prepare_rank()
    failed = Saving(case_of(dp=2))  # it lives on, as it does in the traceback of its failure
    failed.gradients(0)
    restart(folder / "store")
    job = Saving(case_of(dp=2)).run(1)
    dense = torch.optim.SGD([torch.zeros(1)])
    for _ in range(step_guard.PATIENCE_IN_STEPS + 1):
        dense.step()
    return job.tables["items"].num_rows()


def test_the_gradients_that_a_failed_job_left_are_nobodys_mistake(tmp_path):
    assert all(on_two_fresh_ranks(fail_before_the_first_update, tmp_path))
