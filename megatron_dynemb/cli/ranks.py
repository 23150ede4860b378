"""Start ranks on this machine, or join those of `torchrun`, and leave none behind."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from megatron_dynemb.cli.failure import CommandError
from megatron_dynemb.errors import TableError

Main = Callable[[], int | None]
_MOST_RANKS = 1024
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True, kw_only=True)
class Launch:
    ranks: int
    gpus: int
    """How many of this machine's the ranks take in turn. 0 is for the CPU."""
    by_torchrun: bool

    @property
    def shares_gpus(self) -> bool:
        return 0 < self.gpus < self.ranks and not self.by_torchrun


def plan(device: str, ranks: int | None, *, unit: int) -> Launch:
    """What `--device` and `--ranks` come to here. One copy of the model takes `unit` ranks."""
    by_torchrun = all(name in os.environ for name in _TORCHRUN)
    if ranks is not None and by_torchrun:
        raise CommandError("torchrun has started the ranks, so leave out --ranks", status=2)
    if ranks is not None and not 1 <= ranks <= _MOST_RANKS:
        expected = f"a whole number from 1 to {_MOST_RANKS}"
        raise CommandError(f"--ranks: expected {expected}, got {ranks}", status=2)
    gpus = 0 if device == "cpu" else _count_gpus()
    if device == "cuda" and not gpus:
        raise CommandError("--device cuda: torch finds no GPU here", status=2)
    if by_torchrun:
        ranks, here = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"]) + 1
    else:
        ranks = here = ranks or max((gpus or 2) // unit, 1) * unit
    # Ranks that share a GPU talk over gloo, which cannot send a GPU's tensor from rank to rank.
    # Under torchrun, a node cannot know whether the others would choose gloo too.
    if 0 < gpus < here and (unit > 1 or by_torchrun):
        when = "under torchrun" if by_torchrun else "with tensor or pipeline parallelism"
        problem = f"{when}, {here} ranks need a GPU each, and this machine has {gpus}"
        advice = "start fewer" if by_torchrun else "use data parallelism alone"
        raise CommandError(f"{problem}: {advice}, or pass --device cpu", status=2)
    return Launch(ranks=ranks, gpus=gpus, by_torchrun=by_torchrun)


def run_on_ranks(main: Main, *, ranks: int, gpus: int = 0, by_torchrun: bool = False) -> None:
    """Runs `main`, which must pickle, on each rank of a default process group.

    If `main` stops for a signal, it returns the signal's number.
    """
    launch = Launch(ranks=ranks, gpus=gpus, by_torchrun=by_torchrun)
    if by_torchrun:
        stopped = _in_group(main, launch, int(os.environ["LOCAL_RANK"]))
    else:
        stopped = _supervise(main, launch)
    if stopped == signal.SIGINT:
        raise KeyboardInterrupt
    if stopped:
        raise CommandError("terminated", status=128 + stopped)


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _in_group(main: Main, launch: Launch, local_rank: int, **meeting: Any) -> int:
    import torch
    import torch.distributed as dist

    if launch.gpus:
        torch.cuda.set_device(local_rank % launch.gpus)
    # NCCL refuses two ranks on one GPU.
    dist.init_process_group("nccl" if launch.gpus and not launch.shares_gpus else "gloo", **meeting)
    stopped = main() or 0
    dist.barrier()
    dist.destroy_process_group()
    return stopped


def _supervise(main: Main, launch: Launch) -> int:
    """The first rank to fail ends the others and is the only one reported, since their errors would
    only say that it has gone. A signal goes on to the ranks, and a second Ctrl-C kills them.
    """
    context = multiprocessing.get_context("spawn")
    processes: list[BaseProcess] = []
    running: dict[Connection, int] = {}
    signals: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        if signals and number == signal.SIGINT:
            raise KeyboardInterrupt
        signals.append(number)
        for process in processes:
            process.terminate()

    with (
        _handling(signal.SIGTERM, pass_on),
        _handling(signal.SIGINT, pass_on),
        tempfile.TemporaryDirectory(prefix="dynemb-") as folder,
    ):
        try:
            for rank in range(launch.ranks):
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_rank, args=(main, launch, rank, folder, writer))
                # A terminal sends Ctrl-C to every process. Ranks inherit this and leave it to us.
                with _handling(signal.SIGINT, signal.SIG_IGN), writer:
                    process.start()
                    processes.append(process)
                running[reader] = rank
            if signals:
                return signals[0]  # The last ranks have missed it, and none has done anything yet.
            stopped = 0
            while running:
                ready = wait(list(running))
                reader = next(each for each in running if each in ready)
                rank = running.pop(reader)
                stopped = max(stopped, _outcome(rank, processes[rank], reader, bool(signals)))
                if processes[rank].exitcode:
                    break
            return signals[0] if signals else stopped
        finally:
            for started in processes:
                started.kill()
            for started in processes:
                started.join()


def _outcome(rank: int, process: BaseProcess, reader: Connection, signalled: bool) -> int:
    """What the rank's `main` returned. Raises if it failed, unless our own signal ended it."""
    result: int | str = 0
    with reader, contextlib.suppress(EOFError):
        result = reader.recv()
    if isinstance(result, str):
        raise CommandError(result)
    process.join()
    status = process.exitcode or 0
    if status < 0 and not (signalled and status == -signal.SIGTERM):
        raise CommandError(f"rank {rank} was ended by signal {-status}")
    if status > 0:
        raise CommandError(f"rank {rank} exited with status {status}")
    return result


@contextlib.contextmanager
def _handling(number: signal.Signals, handler: Any) -> Iterator[None]:
    """A signal that is ignored stays so, as Ctrl-C is for a job in a script's background."""
    if (previous := signal.getsignal(number)) != signal.SIG_IGN:
        signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _rank(main: Main, launch: Launch, rank: int, folder: str, results: Connection) -> None:
    watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    watcher.start()
    try:
        import torch
        import torch.distributed as dist

        torch.set_num_threads(max(1, _usable_cores() // launch.ranks))
        # The ranks meet through a file, so the only sockets are the back end's, on loopback.
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        store = dist.FileStore(os.path.join(folder, "store"), launch.ranks)
        results.send(_in_group(main, launch, rank, store=store, rank=rank, world_size=launch.ranks))
    except Exception as error:
        known = isinstance(error, TableError)
        results.send(str(error) if known else f"rank {rank} failed:\n{traceback.format_exc()[:-1]}")
        # Staying connected until we are killed keeps the other ranks from failing first.
        watcher.join()


def _exit_with_parent() -> NoReturn:
    """A parent that is killed outright cannot end its ranks, so they watch for that."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
