"""Work beside torch's current stream. On the CPU there is no other, and blocks just run."""

import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from megatron_dynemb.kernels import HOST
from megatron_dynemb.parallel.working_set import WorkingSet

_of_thread = threading.local()


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


class _SideWork:
    """Keeps what the side stream reads alive, until the current stream has been put behind it."""

    def __init__(self, device: torch.device, event: Any, kept: object) -> None:
        # It runs once: when it is called, or else when the last set that waits for it is freed.
        self.wait = weakref.finalize(self, _follow, device, event, kept)
        self.wait.atexit = False


def _follow(device: torch.device, event: Any, kept: object) -> None:
    torch.get_device_module(device).current_stream(device).wait_event(event)


@contextmanager
def filling_aside(sets: Sequence[WorkingSet], world: int, kept: object) -> Iterator[None]:
    """Runs the block on the side stream. Each set waits for it before it reads a new slot.

    The side stream starts behind all that the current one has been given. So what the block
    allocates may be used and freed on the current stream, and the allocator needs no telling.
    What it only reads must be in `kept`, or be freed only after the sets have waited.
    """
    device = sets[0].device
    if device == HOST:
        yield
        return
    runtime, side = torch.get_device_module(device), _side_stream(device)
    first_slots = [
        min(s.view.located, s.view.routed) if world > 1 else s.view.located for s in sets
    ]
    side.wait_stream(runtime.current_stream(device))
    try:
        with runtime.stream(side):
            yield
    except BaseException:
        runtime.current_stream(device).wait_stream(side)
        raise
    work = _SideWork(device, side.record_event(), kept)
    for working_set, first_slot in zip(sets, first_slots, strict=True):
        working_set.arriving.insert(0, (first_slot, work))  # before what runs on a row's arrival


@contextmanager
def on_its_own(device: torch.device) -> Iterator[None]:
    """Runs the block on a stream of this thread's own, and waits for it.

    Threads that shared a stream could put two groups' collectives on it in the wrong order.
    """
    if device == HOST:
        yield
        return
    runtime = torch.get_device_module(device)
    if not hasattr(_of_thread, "stream"):
        _of_thread.stream = runtime.Stream(device)
    # A new thread is on device 0, and leaving the stream would otherwise make a context there.
    with runtime.device(device), runtime.stream(_of_thread.stream):
        yield
        _of_thread.stream.synchronize()
