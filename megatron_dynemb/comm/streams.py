"""Work beside torch's current stream on a GPU."""

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from megatron_dynemb.kernels import HOST

_of_thread = threading.local()


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


@contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """Runs the block on the side stream, behind all that the current one has been given.

    So what the block allocates may be used and freed on the current stream, once that has waited
    for a `SideWork`, and the allocator needs no `record_stream`.
    """
    runtime, side = torch.get_device_module(device), _side_stream(device)
    side.wait_stream(runtime.current_stream(device))
    try:
        with runtime.stream(side):
            yield
    except BaseException:
        runtime.current_stream(device).wait_stream(side)
        raise


class SideWork:
    """All that the side stream has been given so far. `wait()` puts the current stream behind it.

    Until then it keeps `inputs` alive, which the side stream may be reading.
    """

    def __init__(self, device: torch.device, inputs: object) -> None:
        # It runs once: when it is called, or else when this object is freed.
        self.wait = weakref.finalize(
            self, _follow, device, _side_stream(device).record_event(), inputs
        )
        self.wait.atexit = False


def _follow(device: torch.device, event: Any, inputs: object) -> None:
    torch.get_device_module(device).current_stream(device).wait_event(event)


@contextmanager
def on_thread_stream(device: torch.device) -> Iterator[None]:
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
