"""Streams and events that run their work as late as CUDA allows, so a missing wait shows."""

import contextlib
import threading
from collections import deque

import torch

NAME = "emulated"

_running = threading.RLock()
_thread = threading.local()
_logs = {"waits": [], "launches": [], "operations": []}
_streams = []


class Stream:
    def __init__(self, device=None, priority=0):
        self.cuda_stream = len(_streams)
        self.work = deque()
        _streams.append(self)

    @property
    def device(self):
        return torch.device(NAME, 0)

    def enqueue(self, task):
        self.work.append(task)

    def run(self, until=None):
        """Runs the queue to its end, or to an event."""
        with _running:
            while self.work and not (until and until.passed):
                try:
                    self.work[0]()  # to other threads, the stream is busy until this returns
                finally:
                    self.work.popleft()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        if event.mark is not None:
            self.enqueue(event.mark.reach)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return not self.work

    def synchronize(self, why="synchronize"):
        note("waits", why)
        self.run()


class Mark:
    """A place in a stream. An event moves to a new one each time that it is recorded."""

    def __init__(self, stream):
        self.stream, self.passed = stream, not stream.work
        if not self.passed:
            stream.enqueue(lambda: setattr(self, "passed", True))

    def reach(self):
        self.stream.run(until=self)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.mark = None

    def record(self, stream=None):
        self.mark = Mark(stream or current_stream())

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return self.mark is None or self.mark.passed

    def synchronize(self):
        note("waits", "synchronize")
        if self.mark is not None:
            self.mark.reach()


_default = Stream()


def default_stream(device=None):
    return _default


def current_stream(device=None):
    return getattr(_thread, "stream", _default)


def stream_of(handle):
    return _streams[handle]


def busy_streams():
    return [each for each in _streams if each.work]


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    _thread.stream = chosen or before
    try:
        yield
    finally:
        _thread.stream = before


def synchronize(device=None):
    note("waits", "synchronize")
    for each in busy_streams():
        each.run()


def note(kind, entry):
    for log in _logs[kind]:
        log.append(entry)


@contextlib.contextmanager
def _listening(kind):
    log = []
    _logs[kind] = [*_logs[kind], log]
    try:
        yield log
    finally:
        _logs[kind] = [other for other in _logs[kind] if other is not log]


def waits():
    """Yields a list that gains the cause of each wait of the host for the device."""
    return _listening("waits")


def operations():
    """Yields a list that gains the name of all that a GPU would launch: torch's work too."""
    return _listening("operations")


def launches():
    """Yields a list that gains each `native.Launch`."""
    return _listening("launches")
