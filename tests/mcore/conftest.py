import contextlib

import pytest

from tests.ranks import RankPools


class MegatronPools(RankPools):
    """Ranks in CPU mode. Only those in use keep Megatron's groups, whose threads never sleep."""

    in_use = None

    def __call__(self, size):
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
    """`megatron(3).run(function)`, on processes where `mcore.enable_cpu()` has run."""
    yield megatron_pools
    megatron_pools.rest()
