"""Records the collectives of a `Job`, and where in the step each one happens."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_dynemb.comm.shared_memory import SharedMemory
from tests.mcore.job import Job
from tests.probes import describe_all_to_all

_ALL_TO_ALL = "alltoall_base_"


class Event(NamedTuple):
    step: int
    phase: str
    kind: str
    """"handshake", "keys", "rows", "gradients", "gradients awaited", or one of torch's names."""
    size: int = 0
    """The bytes of an all-to-all's input."""


class _Collectives(TorchDispatchMode):
    """Sees every collective, under whatever name its caller imported it."""

    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.partition(".")[0]
        if function.namespace == "c10d" and name == _ALL_TO_ALL:
            self.note(*describe_all_to_all(args[1], args[4]))
        elif function.namespace == "c10d":
            self.note(name)
        return function(*args, **(kwargs or {}))


class _NotingWait:
    def __init__(self, work, note):
        self.work, self.note, self.is_completed = work, note, work.is_completed

    def wait(self):
        self.note("gradients awaited")
        return self.work.wait()


class WatchedJob(Job):
    def __init__(self, case):
        super().__init__(case)
        self.events, self.phase = [], "forward"
        self.config.finalize_model_grads_func = self._finalize

    def note(self, kind, size=0):
        backward = torch._C._current_graph_task_id() != -1
        self.events.append(
            Event(len(self.steps), "backward" if backward else self.phase, kind, size)
        )

    @contextlib.contextmanager
    def during(self, phase):
        self.phase = phase
        yield
        self.phase = "forward"

    def _finalize(self, *args, **kwargs):
        with self.during("finalize"):
            finalize_model_grads(*args, **kwargs)

    def update(self):
        with self.during("update"):
            return super().update()

    def step(self):
        start, through_memory = dist.all_to_all_single, SharedMemory.all_to_all

        def all_to_all(received, sent, *args, **kwargs):
            work = start(received, sent, *args, **kwargs)
            return work and (_NotingWait(work, self.note) if sent.dtype == torch.uint8 else work)

        def in_memory(memory, received, sent, recv_counts, send_counts):
            self.note(*describe_all_to_all(sent, send_counts))
            through_memory(memory, received, sent, recv_counts, send_counts)

        with (
            _Collectives(self.note),
            mock.patch.object(dist, "all_to_all_single", all_to_all),
            mock.patch.object(SharedMemory, "all_to_all", in_memory),
        ):
            super().step()


def watch(case, job_class=WatchedJob):
    job = job_class(case)
    return job.train(), job.events


def select(events, **fields):
    return [e for e in events if all(getattr(e, name) == value for name, value in fields.items())]
