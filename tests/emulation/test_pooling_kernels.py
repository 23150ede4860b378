"""The CUDA kernels of pooling on the owner give the bits of the CPU's."""

import contextlib

import pytest
import torch

import megatron_dynemb as de
from tests import devices, workload
from tests.emulation import bag_scenarios
from tests.emulation.scenarios import assert_same_as_on_cpu, training
from tests.ranks import Ranks


@pytest.mark.parametrize("lengths", [(3, 0, 300, 1, 40), (0,), ()], ids=str)
def test_bags_are_split_alike(accelerator, lengths):
    assert_same_as_on_cpu(bag_scenarios.split_bags, accelerator, lengths)


@pytest.mark.parametrize("dim", [1, 37, 64, 260])
def test_parts_are_added_in_the_same_order(accelerator, dim):
    assert_same_as_on_cpu(bag_scenarios.sums_and_copies, accelerator, dim)


def _training(device_type):
    device = devices.start(device_type, workload.rank_and_world()[0])
    for sharding in (de.RowWise(), de.TableWise()):
        for dim, dtype in ((7, torch.bfloat16), (130, torch.float32)):
            exchange = de.Exchange(dtype=dtype, pooling="owner", bucket_bytes=3000)
            options = {"sharding": sharding, "exchange": exchange, "bags": 8, "calls": 2}
            assert_same_as_on_cpu(training, device, dim, "Adam", dtype, **options)


def test_training_between_ranks(accelerator):
    with contextlib.closing(Ranks(3)) as ranks:  # not the shared ones, since a device stays
        ranks.run(_training, accelerator.type)
