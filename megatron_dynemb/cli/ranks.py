"""Runs a function on ranks that `torch.multiprocessing` starts here, or on those of `torchrun`."""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from megatron_dynemb.cli.failure import CommandError
from megatron_dynemb.errors import TableError

Main = Callable[[], int | None]
_MAX_RANKS = 1024
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True, kw_only=True)
class Launch:
    ranks: int
    gpus: int
    """This machine's GPUs, which go to the ranks round-robin. 0 means the CPU."""
    by_torchrun: bool

    @property
    def shares_gpus(self) -> bool:
        return 0 < self.gpus < self.ranks and not self.by_torchrun


def plan(device: str, ranks: int | None, *, unit: int) -> Launch:
    """Resolves `--device` and `--ranks` for this machine. One model replica takes `unit` ranks."""
    by_torchrun = all(name in os.environ for name in _TORCHRUN_VARIABLES)
    if ranks is not None and by_torchrun:
        raise CommandError("torchrun has started the ranks, so leave out --ranks", status=2)
    if ranks is not None and not 1 <= ranks <= _MAX_RANKS:
        expected = f"a whole number from 1 to {_MAX_RANKS}"
        raise CommandError(f"--ranks: expected {expected}, got {ranks}", status=2)
    gpus = 0 if device == "cpu" else _count_gpus()
    if device == "cuda" and not gpus:
        raise CommandError("--device cuda: torch finds no GPU here", status=2)
    if by_torchrun:
        ranks, local_ranks = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"]) + 1
    else:
        ranks = local_ranks = ranks or max((gpus or 2) // unit, 1) * unit
    # Ranks that share a GPU use gloo, which has no point-to-point send for CUDA tensors.
    # Under torchrun, a node cannot know whether the others would choose gloo too.
    if 0 < gpus < local_ranks and (unit > 1 or by_torchrun):
        when = "under torchrun" if by_torchrun else "with tensor or pipeline parallelism"
        problem = f"{when}, {local_ranks} ranks need a GPU each, and this machine has {gpus}"
        advice = "start fewer" if by_torchrun else "use data parallelism alone"
        raise CommandError(f"{problem}: {advice}, or pass --device cpu", status=2)
    return Launch(ranks=ranks, gpus=gpus, by_torchrun=by_torchrun)


def run_on_ranks(main: Main, *, ranks: int, gpus: int = 0, by_torchrun: bool = False) -> None:
    """Runs `main`, which must pickle, on each rank of a default process group.

    If `main` stops for a signal, it must return the signal's number. This function then raises
    `KeyboardInterrupt` or `CommandError`. It also raises `CommandError` if a spawned rank fails.
    """
    launch = Launch(ranks=ranks, gpus=gpus, by_torchrun=by_torchrun)
    if by_torchrun:
        stop_signal = _run_in_process_group(main, launch, int(os.environ["LOCAL_RANK"]))
    else:
        stop_signal = _spawn_ranks(main, launch)
    if stop_signal == signal.SIGINT:
        raise KeyboardInterrupt
    if stop_signal:
        raise CommandError("terminated", status=128 + stop_signal)


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _run_in_process_group(main: Main, launch: Launch, local_rank: int, **rendezvous: Any) -> int:
    """Initializes the default process group, runs `main`, and destroys the group."""
    import torch
    import torch.distributed as dist

    if launch.gpus:
        torch.cuda.set_device(local_rank % launch.gpus)
    # NCCL refuses two ranks on one GPU.
    backend = "nccl" if launch.gpus and not launch.shares_gpus else "gloo"
    dist.init_process_group(backend, **rendezvous)
    stop_signal = main() or 0
    dist.barrier()
    dist.destroy_process_group()
    return stop_signal


def _spawn_ranks(main: Main, launch: Launch) -> int:
    """Starts the ranks and waits for them. Returns the signal that stopped them, or 0.

    Ctrl-C and SIGTERM reach the ranks as SIGTERM, and a second Ctrl-C kills them. When a rank
    fails, torch ends the others. Their errors would only say that a peer has gone, so only the
    first is reported.
    """
    from torch.multiprocessing import ProcessExitedException, start_processes

    # torch would log a warning for each rank that it ends.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    other_children = set(multiprocessing.active_children())
    signals: list[int] = []

    def live_ranks() -> set[BaseProcess]:
        return set(multiprocessing.active_children()) - other_children

    def forward_signal(number: int, frame: object) -> None:
        if signals and number == signal.SIGINT:
            raise KeyboardInterrupt
        signals.append(number)
        for process in live_ranks():
            process.terminate()

    with (
        _signal_handler(signal.SIGTERM, forward_signal),
        _signal_handler(signal.SIGINT, forward_signal),
        tempfile.TemporaryDirectory(prefix="dynemb-") as folder,
    ):
        try:
            # A terminal sends Ctrl-C to every process. Ranks inherit SIG_IGN and leave it to us.
            with _signal_handler(signal.SIGINT, signal.SIG_IGN):
                arguments = main, launch, Path(folder)
                context = start_processes(_rank_entry, arguments, launch.ranks, join=False)
            if signals:
                return signals[0]  # The last ranks have missed it, and none has done anything yet.
            while not context.join(grace_period=0):
                pass
            results = [int(path.read_text()) for path in Path(folder).glob("result-*")]
            return signals[0] if signals else max(results, default=0)
        except ProcessExitedException as error:
            if signals and error.exit_code == -signal.SIGTERM:
                return signals[0]
            raise CommandError(
                _describe_exit(error.error_index, error.exit_code, Path(folder))
            ) from None
        finally:
            for process in live_ranks():
                process.kill()
            for process in live_ranks():
                process.join()


def _describe_exit(rank: int, status: int, folder: Path) -> str:
    if (report := folder / "failure" / str(rank)).exists():
        return report.read_text("utf-8", "surrogatepass")
    if status < 0:
        return f"rank {rank} was ended by signal {-status}"
    return f"rank {rank} exited with status {status}"


@contextlib.contextmanager
def _signal_handler(number: signal.Signals, handler: Any) -> Iterator[None]:
    """Installs a handler, unless the signal is ignored, as Ctrl-C is in a background job."""
    if (previous := signal.getsignal(number)) != signal.SIG_IGN:
        signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _rank_entry(rank: int, main: Main, launch: Launch, folder: Path) -> None:
    """Runs in each spawned process, and leaves its result or its error in `folder`."""
    import torch
    import torch.distributed as dist

    watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    watcher.start()
    try:
        torch.set_num_threads(max(1, _usable_cores() // launch.ranks))
        # With a file for the rendezvous, the only sockets are the backend's, on loopback.
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        store = dist.FileStore(str(folder / "store"), launch.ranks)
        result = _run_in_process_group(
            main, launch, rank, store=store, rank=rank, world_size=launch.ranks
        )
        (folder / f"result-{rank}").write_text(str(int(result)))
    except (Exception, KeyboardInterrupt) as error:  # torch would count the latter as success
        known = isinstance(error, TableError)
        message = str(error) if known else f"rank {rank} failed:\n{traceback.format_exc()[:-1]}"
        try:
            (folder / "failure").mkdir()
        except FileExistsError:
            watcher.join()  # Another rank failed first, and its exit ends the job.
        (folder / "failure" / str(rank)).write_text(message, "utf-8", "surrogatepass")
        os._exit(1)  # A normal exit could wait for ever on a collective that is still pending.


def _exit_with_parent() -> NoReturn:
    """Ends this rank when its parent dies. torch sends SIGINT for that, which ranks ignore."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
