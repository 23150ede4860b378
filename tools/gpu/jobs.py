"""Commands that run side by side, each with a log, and end with their children at a deadline."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

GRACE_SECONDS = 5
"""How long a job may take to end after its interrupt."""


@dataclass(kw_only=True)
class Job:
    name: str
    command: Sequence[str | Path]
    folder: Path
    log: Path
    environment: Mapping[str, str] = field(default_factory=dict)
    """Added to this process's."""
    status: int | None = None
    """Stays None if the deadline came first."""
    seconds: float | None = None
    """Stays None if it never started."""

    @property
    def outcome(self) -> str:
        if self.status is None:
            return "did not start" if self.seconds is None else "did not finish"
        return "failed" if self.status else "passed"

    def output(self) -> str:
        return self.log.read_text(errors="replace") if self.log.exists() else ""


def run(
    jobs: Sequence[Job], at_once: int, deadline: float, meanwhile: Callable[[], None] = lambda: None
) -> None:
    """`deadline` is on the clock of `time.monotonic`. `meanwhile` is called ten times a second."""
    waiting = list(jobs)
    running: list[tuple[Job, subprocess.Popen[bytes], float]] = []
    try:
        while (waiting or running) and time.monotonic() < deadline:
            if waiting and len(running) < at_once:
                running.append((job := waiting.pop(0), _start(job), time.monotonic()))
                job.seconds = 0.0
                continue
            time.sleep(0.1)
            for job, process, start in list(running):
                job.status, job.seconds = process.poll(), time.monotonic() - start
                if job.status is not None:
                    running.remove((job, process, start))
                    _signal(process, signal.SIGKILL)  # ranks that it has left would hold the GPU
                    print(f"{job.name}: {job.outcome} in {job.seconds:.0f} s", flush=True)
            meanwhile()
    finally:
        _end([process for _, process, _ in running])


def _start(job: Job) -> subprocess.Popen[bytes]:
    with job.log.open("w") as log:
        return subprocess.Popen(
            job.command,
            cwd=job.folder,
            env={**os.environ, **job.environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    """The interrupt lets pytest print its failures, and torchrun end its ranks."""
    for number in (signal.SIGINT, signal.SIGKILL):
        for process in processes:
            _signal(process, number)
        deadline = time.monotonic() + GRACE_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
