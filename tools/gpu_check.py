"""Builds this checkout in place for the local GPU, and runs what is worth most there first.

The stages are the build, a smoke test of the kernels, the demo, the benchmark, and then, side by
side, compute-sanitizer, the tests, and Megatron's example and tests. It uses no network: bring what
the machine lacks with `python -m tools.gpu.pack`. All results and logs go into one archive.
"""

import argparse
import contextlib
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

START = time.monotonic()  # importing torch takes seconds, and they count

import torch  # noqa: E402

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools import nvcc  # noqa: E402
from tools.gpu import archive, jobs, pack, summary  # noqa: E402
from tools.gpu.plan import ROOT, STAGES, Plan  # noqa: E402

# A stage that hangs must leave time for the later ones. These are shares of the time that is left.
_SHARES = {"smoke": 0.15, "demo": 0.4, "benchmark": 0.6}
_SAVE_EVERY_SECONDS = 5


class Check:
    def __init__(self, plan: Plan, options: argparse.Namespace, unpacked: list[str]) -> None:
        self._plan, self._options, self._unpacked = plan, options, unpacked
        self._deadline = START + 60 * options.minutes - 2 * jobs.GRACE_SECONDS
        self._saved_at = -math.inf

    def run(self) -> None:
        stages = {stage: self._plan.stages.get(stage, []) for stage in STAGES}
        self._run(stages["build"], 1, self._deadline)
        if any(job.status != 0 for job in stages["build"]):
            return
        self._run(stages["smoke"], 1, self._deadline_of("smoke"))
        if stages["demo"]:
            *training, recommend = stages["demo"]
            self._run(training, len(training), self._deadline_of("demo"))
            self._run([recommend] * (training[0].status == 0), 1, self._deadline_of("smoke"))
        self._run(stages["benchmark"], 1, self._deadline_of("benchmark"))  # alone: it is timed
        rest = [*stages["sanitizer"], *stages["megatron"], *stages["tests"]]
        self._run(rest, self._options.jobs or self._jobs_at_once(), self._deadline)

    def save(self) -> dict[str, Any]:
        self._saved_at = time.monotonic()
        found = summary.summarise(self._plan)
        found |= {"seconds": round(self._saved_at - START), "unpacked": self._unpacked}
        archive.write(self._options.archive, self._plan.folder, found)
        return found

    def _run(self, some: list[jobs.Job], at_once: int, deadline: float) -> None:
        jobs.run(some, at_once, deadline, self._save_if_due)

    def _save_if_due(self) -> None:
        if time.monotonic() > self._saved_at + _SAVE_EVERY_SECONDS:
            self.save()

    def _deadline_of(self, stage: str) -> float:
        later = self._plan.stages.keys() & STAGES[STAGES.index(stage) + 1 :]
        now = time.monotonic()
        return now + (self._deadline - now) * (_SHARES[stage] if later else 1)

    def _jobs_at_once(self) -> int:
        """A job has up to ten ranks, each with a CUDA context."""
        memory = torch.cuda.get_device_properties(0).total_memory if self._plan.on_gpu else 0
        return max(min(len(os.sched_getaffinity(0)) // 2, memory // (9 << 30)), 1)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--archive", type=Path, default=ROOT / "runs" / "gpu-check.zip", help="for the results")
    add("--pack", type=Path, help="of tools.gpu.pack (default: runs/gpu-pack.zip, if it is there)")
    add("--skip", nargs="+", choices=STAGES, default=[])
    add("--tests", nargs="+", metavar="PATH", help="run these in place of all")
    add("--minutes", type=float, default=9.5, help="it has ended by then, with all that it started")
    add("--jobs", type=int, help="how many groups of tests run at once")
    add("--device", choices=["cuda", "emulated"], default="cuda", help="emulated is a rehearsal")
    options = parser.parse_args()
    if not options.minutes > 0 or (options.jobs is not None and options.jobs < 1):
        parser.error("--minutes and --jobs must be positive")
    if set(options.skip) == set(STAGES):
        parser.error("--skip leaves no stage")
    if options.pack is None and pack.DEFAULT.exists():
        options.pack = pack.DEFAULT
    return options


def main() -> int:
    options = _parse()
    if options.device == "cuda" and not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        sys.exit(f"Nothing was checked: torch {torch.__version__} {cause}.")
    # Jobs inherit a Ctrl-C that is ignored, as it is in a script's background, and could not end.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as name:
        folder, site = Path(name), Path(name, "site")
        try:
            unpacked = pack.unpack(options.pack, site) if options.pack else []
            choices = {"device": options.device, "skipped": options.skip, "tests": options.tests}
            check = Check(plan := Plan(folder, site, **choices), options, unpacked)
            options.archive.parent.mkdir(parents=True, exist_ok=True)
            check.save()
        except (nvcc.BuildError, pack.PackError, OSError) as error:
            sys.exit(f"Nothing was checked: {error}")
        with contextlib.suppress(KeyboardInterrupt):
            check.run()
        summary.show(found := check.save(), plan)
    print(f"\n{'Passed' if found['passed'] else 'FAILED'}. See {options.archive}")
    return 0 if found["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
