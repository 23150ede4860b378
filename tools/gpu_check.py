"""Builds this checkout for the local GPU, in place, then runs the GPU benchmark and the tests.

It needs torch, nvcc and pytest, with setuptools and nanobind for the build, and no network. Tests
that need another package are skipped without it. With Megatron it also runs Megatron's tests and
the bf16 example, on Transformer Engine and Apex if they are installed.
"""

import argparse
import json
import os
import sys
import time
import zipfile
from collections import Counter
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tools import gpu_verdicts, jobs, nvcc  # noqa: E402

# One job each, the longest first.
TESTS = [["tests/parallel"], ["tests/checkpoint"], ["tests/nn"], ["tests/kernels", "tests/store"]]
TESTS.append(["tests/emulation/test_kernels.py"])  # with a GPU, these compare it with the CPU
WITH_MEGATRON = ["tests/mcore", "tests/recipes/hstu/test_steps.py"]
TINY = ["--tables=2", "--rows=300", "--ids=100", "--steps=2"]
# The oracles' products must be in fp32. NVIDIA's containers make them TF32.
EXACT = {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0", "NVIDIA_TF32_OVERRIDE": "0"}
NO_NANOBIND = """the build needs nanobind, which this Python lacks. Do one of these:
  - pip install nanobind
  - on a machine with a network, `pip download nanobind`; bring the wheel, and pass --nanobind WHEEL
  - build a checkout for this Python version with `make setup`; bring it, and pass --skip build"""


class Check:
    """One run. Making it raises `nvcc.BuildError` if the build cannot start."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.output = options, options.output.resolve()
        self.on_gpu = options.device == "cuda"
        self.output.mkdir(parents=True, exist_ok=True)
        self._environment = {**EXACT, "PYTHONPATH": self._python_path()}
        if "build" not in options.skip:
            self._environment |= self._build_settings()
        for pattern in ("*.jsonl", "benchmark.json", "summary.json"):
            for stale in self.output.glob(pattern):
                stale.unlink()

    def _python_path(self) -> str:
        folders, given = [str(ROOT), os.environ.get("PYTHONPATH", "")], self.options.nanobind
        if given is not None:
            if zipfile.is_zipfile(given):
                with zipfile.ZipFile(given) as wheel:
                    wheel.extractall(given := self.output / "wheel")
            given = given.parent if (given / "__init__.py").exists() else given
            if not PathFinder.find_spec("nanobind", [str(given)]):
                raise nvcc.BuildError(f"{self.options.nanobind} is not nanobind's wheel or package")
            folders.insert(1, str(given.resolve()))
        return os.pathsep.join(filter(None, folders))

    def _build_settings(self) -> dict[str, str]:
        if not (self.options.nanobind or find_spec("nanobind")):
            raise nvcc.BuildError(NO_NANOBIND)
        if not self.on_gpu:
            return {"DYNEMB_CUDA": "0"}
        known = nvcc.architectures_of(nvcc.find({**os.environ, "DYNEMB_CUDA": "1"}) or "")
        capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        arch_list = " ".join(nvcc.nearest(10 * a + b, known) for a, b in sorted(set(capabilities)))
        return {"DYNEMB_CUDA": "1", "TORCH_CUDA_ARCH_LIST": arch_list}

    def _job(self, name: str, *arguments: str | Path, folder: Path = ROOT) -> jobs.Job:
        log, command = self.output / f"{name}.log", [sys.executable, *arguments]
        log.unlink(missing_ok=True)
        environment = self._environment
        return jobs.Job(name=name, command=command, folder=folder, log=log, environment=environment)

    def build(self) -> jobs.Job:
        """Away from pyproject.toml, which the machine's setuptools may be too old to read."""
        (folder := self.output / "build").mkdir(exist_ok=True)
        (folder / "csrc").unlink(missing_ok=True)
        (folder / "csrc").symlink_to(ROOT / "csrc")
        arguments = "build_ext", "--force", f"--build-lib={ROOT}"
        return self._job("build", ROOT / "setup.py", *arguments, folder=folder)

    def benchmark(self) -> jobs.Job:
        size = [] if self.on_gpu else TINY
        arguments = f"--device={self.options.device}", f"--json={self.output / 'benchmark.json'}"
        return self._job("benchmark", "-m", "tools.bench.gpu", *arguments, *size)

    def pytest(self, name: str, targets: list[str]) -> jobs.Job:
        record, device = f"--record={self.output / name}.jsonl", f"--device={self.options.device}"
        plugins = "--config-file=pyproject.toml", "-p", "tests.recording", "-p", "no:cacheprovider"
        reports = "-v", "--tb=short", "--continue-on-collection-errors"
        return self._job(name, "-m", "pytest", *plugins, *reports, record, device, *targets)

    def examples(self) -> list[jobs.Job]:
        """Megatron prefers Transformer Engine, so Apex gets a run on Megatron's own layers."""
        torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
        ranks = 2 if self.on_gpu and torch.cuda.device_count() > 1 else 1
        command = *torchrun, f"--nproc-per-node={ranks}", "examples/megatron_gpt_bf16.py"
        examples = [self._job("example", *command)]
        if find_spec("transformer_engine") and find_spec("apex"):
            examples.append(self._job("example-local", *command, "--local"))
        return examples


def has_megatron() -> bool:
    spec = find_spec("megatron")
    return bool(spec and PathFinder.find_spec("core", list(spec.submodule_search_locations or ())))


def jobs_at_once(on_gpu: bool) -> int:
    """A job has up to ten ranks, each with a CUDA context."""
    memory = torch.cuda.get_device_properties(0).total_memory if on_gpu else 0
    return max(min(len(os.sched_getaffinity(0)) // 3, memory // (12 << 30)), 1)


def run(check: Check) -> dict[str, Any]:
    options, start = check.options, time.monotonic()
    deadline = start + 60 * options.minutes
    build = [] if "build" in options.skip else [check.build()]
    benchmark = [] if "benchmark" in options.skip else [check.benchmark()]
    groups = [options.tests] if options.tests else TESTS
    tests = [check.pytest(f"tests-{i}-{Path(t[0]).stem}", t) for i, t in enumerate(groups, 1)]
    examples = []
    if "megatron" not in options.skip and has_megatron():
        examples = check.examples()
        tests += [] if options.tests else [check.pytest("tests-megatron", WITH_MEGATRON)]
    tests = [] if "tests" in options.skip else tests

    jobs.run(build, 1, deadline)
    if all(job.status == 0 for job in build):
        jobs.run(benchmark, 1, (time.monotonic() + deadline) / 2)  # alone, since it is timed
        jobs.run([*examples, *tests], options.jobs or jobs_at_once(check.on_gpu), deadline)
    else:
        benchmark, examples, tests = [], [], []

    gpus = torch.cuda.device_count() if check.on_gpu else 0
    results, figures = gpu_verdicts.read_tests(check.output), check.output / "benchmark.json"
    everything = [*build, *benchmark, *examples, *tests]
    trained = all(map(gpu_verdicts.learned, examples))
    return {
        "passed": trained and all(job.status == 0 for job in everything),
        "seconds": round(time.monotonic() - start),
        "torch": torch.__version__,
        "gpus": [torch.cuda.get_device_name(index) for index in range(gpus)],
        "verdicts": {
            "One GPU": gpu_verdicts.on_one_gpu(gpus, results, [*benchmark, *tests]),
            "NCCL across ranks": gpu_verdicts.over_nccl(gpus, results),
            **{name: gpu_verdicts.on_library(name, examples) for name in gpu_verdicts.LIBRARIES},
        },
        "left_out": options.skip + ([] if has_megatron() else ["megatron, which is not installed"]),
        "jobs": [
            {"name": job.name, "outcome": job.outcome, "seconds": round(job.seconds)}
            for job in everything
        ],
        "tests": gpu_verdicts.tally(results),
        "failed": [test["test"] for test in results if test["outcome"] == "failed"],
        "skipped": Counter(test["reason"] for test in results if test["outcome"] == "skipped"),
        "benchmark": json.loads(figures.read_text()) if figures.exists() else None,
    }


def show(summary: dict[str, Any], output: Path) -> None:
    for job in summary["jobs"]:
        log = output / f"{job['name']}.log"
        if job["outcome"] != "passed" or job["name"] == "benchmark":
            print(f"\n== {job['name']} {job['outcome']}: {log}")
            print(*(log.read_text().splitlines()[-30:] if log.exists() else ()), sep="\n")
    where = ", ".join(summary["gpus"]) or "the emulated device, where times mean nothing"
    print(f"\n== torch {summary['torch']} on {where}: {summary['seconds']} s")
    print(f"{'Tests':<20}{summary['tests']}")
    for reason, count in summary["skipped"].items():
        print(f"{'':<20}{count} tests or files skipped: {reason}")
    for part in summary["left_out"]:
        print(f"{'Left out':<20}{part}")
    for name, verdict in summary["verdicts"].items():
        print(f"{name:<20}{verdict}")
    print(f"\n{'Passed' if summary['passed'] else 'FAILED'}. See {output / 'summary.json'}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "emulated"], default="cuda", help="emulated tries this script")
    add("--skip", nargs="+", choices=["build", "benchmark", "tests", "megatron"], default=[])
    add("--tests", nargs="+", metavar="PATH", help="run these in place of all")
    add("--nanobind", type=Path, help="its wheel or its folder, if it is not installed")
    add("--minutes", type=float, default=9.5, help="what has not ended by then is stopped")
    add("--jobs", type=int, help="how many groups of tests run at once")
    add(
        "--output", type=Path, default=ROOT / "runs" / "gpu-check", help="for logs and summary.json"
    )
    options = parser.parse_args()
    if options.minutes <= 0 or (options.jobs is not None and options.jobs < 1):
        parser.error("--minutes and --jobs must be positive")
    if options.device == "cuda" and not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        sys.exit(f"Nothing was checked: torch {torch.__version__} {cause}.")
    try:
        check = Check(options)
    except nvcc.BuildError as error:
        sys.exit(f"Nothing was checked: {error}")
    summary = run(check)
    (check.output / "summary.json").write_text(json.dumps(summary, indent=1))
    show(summary, check.output)
    return 0 if summary["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
