import pytest

from tests.emulation import device as emulation


@pytest.fixture(scope="session")
def emulated():
    return emulation.install()
