"""Real processes on the device under test, kept between tests since starting them takes time."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests import devices

# Children fork from a server that has done the slow imports, and has run nothing.
_CONTEXT = multiprocessing.get_context("forkserver")


def preload(*modules):
    """Has an effect only before the first rank starts."""
    _CONTEXT.set_forkserver_preload(
        ["pytest", "torch", "torch._dynamo", "megatron_dynemb.nn", *modules]
    )


preload()


def _serve(rank, size, store, pipe, group_timeout, backend, device_name, as_default):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    device, timeout = devices.start(device_name, rank), timedelta(seconds=group_timeout)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    with contextlib.suppress(EOFError), devices.under_test(device, default=as_default):
        while True:
            task = pipe.recv_bytes()
            try:
                function, args, kwargs = pickle.loads(task)
                reply = devices.dumps((True, function(*args, **kwargs)))
            except pytest.skip.Exception as skip:
                reply = pickle.dumps((None, skip.msg))
            except BaseException:
                reply = pickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(reply)


class Ranks:
    """`size` processes with a default process group: NCCL if each has a GPU, or else gloo."""

    used = set()  # noqa: RUF012 - of all pools
    """The backend and the size of those that have run something."""

    def __init__(self, size, group_timeout=120, backend=None):
        device = devices.current()
        as_default = torch.get_default_device() == device
        self._backend = backend or (devices.backend(device.type, size) if as_default else "gloo")
        following = self._backend, device.type, as_default
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            args = rank, size, f"{self._folder.name}/store", theirs, group_timeout, *following
            self._processes.append(_CONTEXT.Process(target=_serve, args=args))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    @property
    def alive(self):
        return bool(self._processes)

    def run(self, function, *args, timeout=180, may_die=(), **kwargs):
        """Calls a module-level function on every rank, and returns the results in rank order."""
        self.used.add((self._backend, len(self._pipes)))
        for pipe in self._pipes:
            pipe.send_bytes(devices.dumps((function, args, kwargs)))
        results, waiting = [None] * len(self._pipes), dict(enumerate(self._pipes))
        deadline = time.monotonic() + timeout
        while waiting:
            ready = wait(waiting.values(), max(deadline - time.monotonic(), 0))
            if not ready:
                self._fail(f"ranks {list(waiting)} did not finish in {timeout} s")
            for rank in [rank for rank, pipe in waiting.items() if pipe in ready]:
                try:
                    ok, results[rank] = pickle.loads(waiting.pop(rank).recv_bytes())
                except (EOFError, ConnectionError):
                    ok, results[rank] = (True, None) if rank in may_die else (False, "it died")
                if ok is None:
                    self.close()
                    pytest.skip(results[rank])
                if not ok:
                    self._fail(f"rank {rank} failed:\n{results[rank]}")
        return results

    def _fail(self, message):
        self.close()  # the others may be stuck in a collective
        pytest.fail(message, pytrace=False)

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes = []
        self._folder.cleanup()


class RankPools:
    """One `Ranks` for each size and device, replaced after a failure."""

    def __init__(self):
        self._pools = {}

    def __call__(self, size):
        key = size, devices.current(), torch.get_default_device()
        if key not in self._pools or not self._pools[key].alive:
            self._pools[key] = self._start(size)
        return self._pools[key]

    def _start(self, size):
        return Ranks(size)

    def close(self):
        for pool in self._pools.values():
            pool.close()
