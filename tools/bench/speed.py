"""Times a training step beside FBGEMM, TorchRec and torch, and checks our rows against an oracle.

The sides take turns, step by step, on the same ids and threads. A shared machine moves absolute
times, so a result is the ratio of the medians, with the quartiles of the steps' own ratios.
"""

import argparse
import functools
import importlib.metadata
import json
import os
import platform
import re
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch.distributed as dist

from megatron_dynemb import kernels
from megatron_dynemb.cli.failure import CommandError
from megatron_dynemb.cli.ranks import run_on_ranks
from tools.bench import plot, report, turns
from tools.bench.contests import CONTESTS, Contest
from tools.bench.sides import Ours
from tools.bench.turns import Outcome

_PACKAGES = "torch", "fbgemm-gpu-cpu", "torchrec", "matplotlib"


def measure(contest: Contest, steps: int) -> Outcome:
    """In new processes, so that no contest inherits another's memory."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcome.json")
        run_on_ranks(functools.partial(_on_rank, contest, steps, path), ranks=contest.ranks)
        return Outcome(**json.loads(path.read_text()))


def _on_rank(contest: Contest, steps: int, path: Path) -> None:
    outcome = turns.run(contest, steps)
    if dist.get_rank() == 0:
        path.write_text(json.dumps(asdict(outcome)))


def _processor() -> str:
    info = dict(re.findall(r"^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = info.get("model name", platform.machine())
    if "cpu family" in info:
        name += f" (family {info['cpu family']}, model {info['model']})"
    return f"{len(os.sched_getaffinity(0))} cores of an {name}, {kernels.instruction_set()}"


def write(outcomes: dict[str, Outcome], steps: int, versions: dict[str, str], folder: Path) -> str:
    """Writes speed.md, speed.json and speed.svg, and returns the first's text."""
    results = [(CONTESTS[name], outcome) for name, outcome in outcomes.items()]
    ratios = {name: report.ratios(CONTESTS[name], outcome) for name, outcome in outcomes.items()}
    contests = {
        name: {"ratios": [asdict(r) | {"met": r.met} for r in ratios[name]], **asdict(outcome)}
        for name, outcome in outcomes.items()
    }
    record = {"processor": _processor(), "versions": versions, "contests": contests}
    (folder / "speed.json").write_text(json.dumps(record, indent=1))
    packages = ", ".join(map(" ".join, versions.items()))
    text = f"{_processor()}; {packages}; {steps} steps\n\n{report.markdown(results)}"
    (folder / "speed.md").write_text(text)
    against_peers = [
        ratio
        for name in outcomes
        if all(rival.make is not Ours for rival in CONTESTS[name].rivals.values())
        for ratio in ratios[name]
        if ratio.target
    ]
    if against_peers:
        plot.draw(against_peers, f"A training step on {_processor()}", folder / "speed.svg")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=CONTESTS,
        default=list(CONTESTS),
        metavar="CONTEST",
        help=f"of {', '.join(CONTESTS)}; more-rows needs 14 GB of memory",
    )
    parser.add_argument("--steps", type=int, default=20, help="timed steps of each side")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="for the results")
    parser.add_argument(
        "--plain-malloc", action="store_true", help="leave the allocators at their defaults"
    )
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    try:
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        options.out.mkdir(parents=True, exist_ok=True)
    except importlib.metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed: run `make bench-speed`")
    except OSError as error:
        parser.error(f"--out: {error}")
    if not options.plain_malloc:
        os.environ.update(turns.MEMORY_SETTINGS)
    outcomes: dict[str, Outcome] = {}
    for name in options.only:
        print(f"{CONTESTS[name].title} ...", file=sys.stderr, flush=True)
        try:
            outcomes[name] = measure(CONTESTS[name], options.steps)
        except CommandError as error:
            raise SystemExit(f"{name}: {error}") from None
        text = write(outcomes, options.steps, versions, options.out)  # a failure keeps the rest
    print(text)


if __name__ == "__main__":
    main()
