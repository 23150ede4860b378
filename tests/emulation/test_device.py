"""The emulated device refuses what CUDA refuses, and counts the waits that CUDA has."""

import pytest
import torch
import torch.distributed as dist

from tests.emulation import streams
from tests.emulation.device import BACKEND, waits


@pytest.fixture
def x(emulated):
    return torch.arange(4, device=emulated)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.cat([x, torch.arange(2)]),
        lambda x: torch.ones(4)[x],
        lambda x: x.index_select(0, torch.arange(2)),
        lambda x: torch.tensor(1).add_(x[0]),
        lambda x: x.random_(generator=torch.Generator()),
        lambda x: x.numpy(),
    ],
)
def test_mixing_devices_raises(x, mistake):
    with pytest.raises((RuntimeError, TypeError), match="emulated"):
        mistake(x)


@pytest.mark.parametrize(
    ("expression", "count"),
    [
        (lambda x: (x * torch.tensor(2)).sort()[0].cumsum(0)[x], 0),
        (lambda x: x.repeat_interleave(x, output_size=6), 0),
        (lambda x: x.copy_(torch.arange(4), non_blocking=True), 0),
        (lambda x: x.to("cpu", non_blocking=True), 0),
        (lambda x: x.copy_(torch.arange(4)), 1),
        (lambda x: x[torch.arange(2)], 1),
        (lambda x: x.repeat_interleave(x), 1),
        (lambda x: x[0].item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 1], 1),
        (lambda x: x.unique(), 1),
    ],
)
def test_waits_are_counted(x, expression, count):
    with waits() as log:
        expression(x)
    assert len(log) == count


def test_memory_is_garbage_until_a_copy_has_been_waited_for(x):
    host = x.to("cpu", non_blocking=True)
    assert host.min() > 2**60
    assert torch.empty_like(x).min() > 2**60
    streams.synchronize()
    assert host.tolist() == [0, 1, 2, 3]


def test_collectives_demand_what_nccl_does(x, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_to_all_single(received := torch.empty_like(x), x)
        assert received.tolist() == [0, 1, 2, 3]
        for message, words in ((x.cpu(), "cpu"), (x[::2], "contiguous"), (x.short(), "data type")):
            with pytest.raises((RuntimeError, ValueError, TypeError), match=words):
                dist.all_reduce(message)
    finally:
        dist.destroy_process_group()
