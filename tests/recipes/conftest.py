import contextlib
import functools

import pytest

from tests.mcore.conftest import MegatronPools
from tests.recipes.training import train_on


@pytest.fixture(scope="session")
def train():
    """`train("--ranks 2 --steps 3 ...")`, on processes that stay between the tests."""
    with contextlib.closing(MegatronPools()) as pools:
        yield functools.partial(train_on, pools)
