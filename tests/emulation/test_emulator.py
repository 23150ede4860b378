"""The emulator runs right kernels right, and catches wrong ones."""

from ctypes import c_char_p, c_void_p

import pytest
import torch

from tests.emulation import build, native, streams
from tests.emulation.native import DeviceError

THREADS = torch.arange(192, dtype=torch.int32)


@pytest.fixture(scope="module")
def specimens(emulated):
    library = native.load(build.library(build.HERE / "specimens.cu"))
    library.exports.specimen.restype = c_char_p
    return library


@pytest.fixture
def launch(specimens):
    def launch(name, data, blocks=3, threads=64):
        stream = c_void_p(streams.current_stream().cuda_stream)
        address = c_void_p(data.data_ptr())
        if error := specimens.exports.specimen(name.encode(), address, blocks, threads, stream):
            raise DeviceError(error.decode())
        return data

    specimens.shuffle(0)
    return launch


@pytest.fixture
def zeros(emulated):
    return lambda n=192: torch.zeros(n, dtype=torch.int32, device=emulated)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sum of 8", THREADS // 8 * 64 + 28),
        ("third of 8", THREADS // 8 * 8 + 2),
        ("match", 15 << THREADS % 32 // 4 * 4),
        ("max", -1 - THREADS // 32 * 32),
    ],
)
def test_warp_primitives(launch, zeros, name, expected):
    assert launch(name, zeros()).tolist() == expected.tolist()


def test_a_race_loses_updates_and_an_atomic_does_not(launch, zeros):
    assert launch("racy count", zeros(1)).item() < launch("count", zeros(1)).item() == 192


def test_the_seed_decides_the_order_of_threads(specimens, launch, zeros):
    orders = []
    for seed in (1, 1, 2):
        specimens.shuffle(seed)
        orders.append(launch("arrival", zeros(193))[1:].tolist())
    assert orders[0] == orders[1] != orders[2]
    assert max(orders[0][:64]) > min(orders[0][128:]), "blocks run side by side"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("outside its mask", "not in its own mask"),
        ("source outside", "reads lane 0"),
        ("source exited", "reads lane 0"),
        ("masks differ", "deadlock"),
    ],
)
def test_a_bad_mask_is_caught_with_its_line(launch, zeros, name, message):
    with pytest.raises(DeviceError, match=rf"{message}.*specimens\.cu:\d+"):
        launch(name, zeros()).cpu()
    assert launch("count", zeros(1)).item() == 192


@pytest.mark.parametrize(
    ("name", "blocks", "threads"),
    [("count", 0, 32), ("count", 1, 1025), ("large parameters", 1, 1)],
)
def test_a_launch_that_cuda_refuses_fails(launch, zeros, name, blocks, threads):
    with pytest.raises(DeviceError, match="invalid"):
        launch(name, zeros(), blocks, threads)


def test_a_kernel_reaches_only_device_and_pinned_memory(launch, zeros):
    pinned = launch("increment", torch.zeros(192, dtype=torch.int32, pin_memory=True))
    streams.synchronize()
    assert pinned.tolist() == [1] * 192
    for data in (zeros(191), torch.zeros(192, dtype=torch.int32)):
        launch("increment", data)
        with pytest.raises(DeviceError, match="illegal address"):
            streams.synchronize()


def test_the_host_cannot_read_device_memory(launch, zeros):
    with pytest.raises(DeviceError, match="the host touches device memory"):
        launch("host reads", zeros())


def test_a_wide_store_must_be_aligned(launch, zeros):
    assert launch("quads", zeros(772)[4:])[::4].tolist() == THREADS.tolist()
    with pytest.raises(DeviceError, match="misaligned"):
        launch("quads", zeros(772)[2:]).cpu()


@pytest.mark.parametrize("waits", [False, True])
def test_a_side_stream_runs_only_when_it_is_waited_for(launch, zeros, waits):
    data, side = zeros(1), streams.Stream()
    side.wait_stream(streams.current_stream())
    with streams.stream(side):
        launch("count", data)
    if waits:
        streams.current_stream().wait_stream(side)
    assert data.item() == 192 * waits
    side.synchronize()


def test_freed_memory_lasts_for_its_own_stream_and_recorded_ones(launch, zeros):
    side = streams.Stream()

    def use_and_free(stream, record):
        data = zeros(1)
        stream.wait_stream(streams.current_stream())
        with streams.stream(stream):
            launch("count", data)
        if record:
            data.record_stream(stream)
        del data
        streams.synchronize()

    use_and_free(streams.current_stream(), record=False)
    use_and_free(side, record=True)
    with pytest.raises(DeviceError, match="illegal address"):
        use_and_free(side, record=False)
