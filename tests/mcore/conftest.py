import contextlib
from pathlib import Path

import pytest
import torch

from tests import devices, ranks
from tests.ranks import RankPools


def pytest_collection_finish(session):
    """Where every rank needs Megatron, they fork with it. On a GPU, its import may start CUDA."""
    all_ours = all(item.path.parent == Path(__file__).parent for item in session.items)
    if all_ours and not torch.cuda.is_available():
        ranks.preload("megatron_dynemb.mcore", "megatron.core.models.gpt")


class MegatronPools(RankPools):
    """Only the ranks in use keep Megatron's groups, whose threads never sleep."""

    in_use = None

    def __call__(self, size):
        devices.require_a_gpu_each(size)
        pool = super().__call__(size)
        if pool is not self.in_use:
            self.rest()
        self.in_use = pool
        return pool

    def _start(self, size):
        from tests.mcore.job import prepare_rank

        pool = super()._start(size)
        pool.run(prepare_rank)
        return pool

    def rest(self):
        from tests.mcore.groups import end_groups

        if self.in_use is not None and self.in_use.alive:
            self.in_use.run(end_groups)
        self.in_use = None


@pytest.fixture(scope="session")
def megatron_pools():
    with contextlib.closing(MegatronPools()) as pools:
        yield pools


@pytest.fixture(scope="module")
def megatron(megatron_pools):
    """`megatron(3).run(function)`, on GPUs or else on processes in CPU mode."""
    yield megatron_pools
    megatron_pools.rest()
