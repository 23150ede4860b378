import contextlib

import pytest
from hypothesis import settings

from tests.ranks import RankPools

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function)`, on processes that never import Megatron."""
    with contextlib.closing(RankPools()) as pools:
        yield pools
