"""However a job ends, it says why once and leaves no rank behind."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

# `dynemb train`, with the recipe replaced by ranks that wait for each other for ever.
SCRIPT = """
import os, signal, sys, time
from megatron_dynemb.cli import main, train
from megatron_dynemb.errors import TableError

def rank_main(*settings, **options):
    import torch.distributed as dist
    if sys.argv[1] == "stubborn":
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"asked to stop\\n"))
    dist.barrier()
    if dist.get_rank() == 1:
        print(os.getpid(), flush=True)
    if sys.argv[1] == "all refuse":
        raise TableError("a bad column " * 10_000)
    if sys.argv[1] == "stop":
        return signal.SIGTERM
    if dist.get_rank() == 1:
        if sys.argv[1] == "exit":
            os._exit(3)
        if sys.argv[1] == "refuse":
            raise TableError("a bad column")
        if sys.argv[1] == "raise":
            raise ValueError("a bad batch")
        time.sleep(600)
    dist.barrier()

if __name__ == "__main__":
    train._rank_main = rank_main
    sys.exit(main(["train", "--device", "cpu"]))
"""


@contextlib.contextmanager
def started(tmp_path, mode):
    """The command and the process id of rank 1, once both ranks are running."""
    script = tmp_path / "job.py"
    script.write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, script, mode],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        try:
            yield command, int(command.stdout.readline())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)


def finished(command):
    """Every rank holds the command's pipes open, so this returns only when all have gone."""
    _, errors = command.communicate(timeout=30)
    return command.returncode, errors


def test_an_exception_is_shown_once(tmp_path):
    with started(tmp_path, "raise") as (command, _):
        status, errors = finished(command)
    assert status == 1
    assert errors.startswith("dynemb train: error: rank 1 failed:")
    assert errors.endswith("ValueError: a bad batch\n")
    assert errors.count("Traceback") == 1


def test_a_fault_in_the_input_has_no_traceback(tmp_path):
    with started(tmp_path, "refuse") as (command, _):
        assert finished(command) == (1, "dynemb train: error: a bad column\n")


@pytest.mark.parametrize(
    ("mode", "status", "message"),
    [
        ("all refuse", 1, "a bad column " * 10_000),
        ("exit", 1, "rank 1 exited with status 3"),
        ("stop", 143, "terminated"),
    ],
    ids=["a long error on every rank", "an exit status", "a signal that only the ranks got"],
)
def test_how_the_ranks_ended_is_reported_once(tmp_path, mode, status, message):
    with started(tmp_path, mode) as (command, _):
        assert finished(command) == (status, f"dynemb train: error: {message}\n")


def test_a_killed_rank_is_named(tmp_path):
    with started(tmp_path, "wait") as (command, rank_1):
        os.kill(rank_1, signal.SIGKILL)
        assert finished(command) == (1, "dynemb train: error: rank 1 was ended by signal 9\n")


def test_ranks_use_only_loopback_and_end_on_a_second_ctrl_c(tmp_path):
    with started(tmp_path, "stubborn") as (command, rank_1):
        ranks = psutil.Process(command.pid).children()
        hosts = {each.laddr.ip for rank in ranks for each in rank.net_connections()}
        assert hosts
        assert hosts <= {"127.0.0.1", "::1"}

        # A terminal signals the whole group, and a rank may get there before the command does.
        os.kill(rank_1, signal.SIGINT)
        os.killpg(command.pid, signal.SIGINT)
        assert command.stdout.readline() == "asked to stop\n"
        os.killpg(command.pid, signal.SIGINT)
        assert finished(command) == (130, "dynemb train: interrupted\n")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_ranks_end_with_the_command(number, status, tmp_path):
    with started(tmp_path, "wait") as (command, _):
        command.send_signal(number)
        assert finished(command)[0] == status
