import pytest
import torch

from tests.emulation import device as emulation


@pytest.fixture(scope="session")
def emulated():
    """The emulated device, without the package's kernels."""
    if torch.cuda.is_available():
        pytest.skip("torch has one accelerator in a process, and here it is the GPU")
    return emulation.add_device()


@pytest.fixture
def emulated_kernels(emulated):
    """The emulated device, with the kernels of csrc/cuda and a fixed order of threads."""
    emulation.install()
    emulation.shuffle(0)
    return emulated


@pytest.fixture
def accelerator(request, device):
    """Where the CUDA kernels run: on the GPU under test, or else in emulation."""
    return device if device.type == "cuda" else request.getfixturevalue("emulated_kernels")
