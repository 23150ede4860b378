"""Start ranks on this machine, and leave none behind however the job ends."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from megatron_dynemb.cli.failure import CommandError


def run_on_ranks(main: Callable[[], None], *, ranks: int) -> None:
    """Run `main`, which must pickle, in `ranks` processes that form a gloo group over loopback.

    The first rank to fail ends the others and is the only one reported, since their errors would
    only say that it has gone.
    """
    context = multiprocessing.get_context("spawn")
    processes: list[BaseProcess] = []
    running: dict[Connection, int] = {}
    with (
        _handling(signal.SIGTERM, _raise_terminated),
        tempfile.TemporaryDirectory(prefix="dynemb-") as folder,
    ):
        try:
            for rank in range(ranks):
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_rank, args=(main, rank, ranks, folder, writer))
                # A terminal sends Ctrl-C to every process. Ranks inherit this and leave it to us.
                with _handling(signal.SIGINT, signal.SIG_IGN), writer:
                    process.start()
                    processes.append(process)
                running[reader] = rank
            while running:
                ready = wait(list(running))
                reader = next(each for each in running if each in ready)
                rank = running.pop(reader)
                _raise_if_failed(rank, processes[rank], reader)
        finally:
            for started in processes:
                started.kill()
            for started in processes:
                started.join()


def _raise_if_failed(rank: int, process: BaseProcess, reader: Connection) -> None:
    with reader, contextlib.suppress(EOFError):
        raise CommandError(f"rank {rank} failed:\n{reader.recv().rstrip()}")
    process.join()
    status = process.exitcode or 0
    if status < 0:
        raise CommandError(f"rank {rank} was ended by signal {-status}")
    if status > 0:
        raise CommandError(f"rank {rank} exited with status {status}")


def _raise_terminated(number: int, frame: object) -> NoReturn:
    raise CommandError("terminated", status=128 + number)


@contextlib.contextmanager
def _handling(number: signal.Signals, handler: Any) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _rank(main: Callable[[], None], rank: int, ranks: int, folder: str, errors: Connection) -> None:
    watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    watcher.start()
    try:
        import torch
        import torch.distributed as dist

        torch.set_num_threads(max(1, _usable_cores() // ranks))
        # The ranks meet through a file, so the only sockets are gloo's, and those are on loopback.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store = dist.FileStore(os.path.join(folder, "store"), ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        main()
        dist.barrier()
        dist.destroy_process_group()
    except Exception:
        errors.send(traceback.format_exc())
        # Staying connected until we are killed keeps the other ranks from failing first.
        watcher.join()


def _exit_with_parent() -> None:
    """A parent that is killed outright cannot end its ranks, so they watch for that."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
