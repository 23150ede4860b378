"""The GPU check never claims more than it ran. Here it has no GPU."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tools import gpu_verdicts, jobs

SCRIPT = Path(__file__).parents[2] / "tools" / "gpu_check.py"
SAMPLE = """
import pytest

def test_that_passes(): pass
def test_that_fails(): assert False
def test_that_lacks_a_package(): raise ModuleNotFoundError("No module named 'psutil'")
"""


def check(*arguments):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so_and_fails():
    done = check()
    assert done.returncode == 1 and done.stderr.startswith("Nothing was checked: torch")


def test_on_the_emulated_device_it_runs_its_jobs_and_reports_a_failing_test(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    targets = "tests/kernels/test_initializers.py::test_a_constant", tmp_path / "test_sample.py"
    options = "--device=emulated", f"--output={tmp_path}", "--skip", "build", "megatron"
    done = check(*options, "--tests", *targets)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (done.returncode, summary["passed"]) == (1, False)
    assert [job["outcome"] for job in summary["jobs"]] == ["passed", "failed"], done.stdout
    assert summary["tests"] == "2 passed, 1 failed, 1 skipped"
    assert summary["skipped"] == {"psutil is not installed": 1}
    assert [each["rows_match"] for each in summary["benchmark"]["contests"]] == [True, True]
    assert [*summary["verdicts"]] == ["One GPU", "NCCL across ranks", "Transformer Engine", "Apex"]
    assert all(verdict.startswith("not run") for verdict in summary["verdicts"].values())


def job(tmp_path, status=None, output="", code=""):
    (log := tmp_path / f"{len([*tmp_path.iterdir()])}.log").write_text(output)
    command = [sys.executable, "-c", code]
    return jobs.Job(name="job", command=command, folder=tmp_path, log=log, status=status)


def test_a_job_that_passes_the_deadline_is_ended_and_is_no_pass(tmp_path):
    slow, unstarted = job(tmp_path, code="import time; time.sleep(600)"), job(tmp_path)
    jobs.run([slow, unstarted], 1, time.monotonic() + 0.5)
    assert slow.outcome == unstarted.outcome == "ran out of time"
    passed = [{"outcome": "passed"}]
    assert gpu_verdicts.on_one_gpu(1, passed, [slow]).startswith("INCOMPLETE")
    assert gpu_verdicts.on_one_gpu(1, passed, [job(tmp_path, 1)]).startswith("FAILED")
    assert gpu_verdicts.on_one_gpu(1, passed, [job(tmp_path, 0)]).startswith("passed")


@pytest.mark.parametrize(
    ("outcome", "ranks", "verdict"),
    [
        ("passed", [["nccl", 1], ["gloo", 3]], "not run"),
        ("passed", [["nccl", 2], ["gloo", 3]], "passed on up to 2 ranks"),
        ("failed", [["nccl", 2]], "FAILED"),
    ],
)
def test_nccl_counts_only_between_ranks(outcome, ranks, verdict):
    assert gpu_verdicts.over_nccl(2, [{"outcome": outcome, "ranks": ranks}]).startswith(verdict)


@pytest.mark.parametrize(
    ("first_line", "last_loss", "verdicts"),
    [
        ("on cuda:0 with transformer_engine.pytorch.optimizers", 0.01, ["passed", "not run"]),
        ("on cuda:0 with megatron.core.fusions.fused_layer_norm", "nan", ["not run", "FAILED"]),
        ("on cpu with apex.optimizers", 0.01, ["not run", "not run"]),
    ],
)
def test_a_library_counts_only_if_megatron_used_it(tmp_path, first_line, last_loss, verdicts):
    example = job(tmp_path, 0, f"{first_line}\nloss 3.4, 9 rows\nloss {last_loss}, 9 rows\n")
    found = [gpu_verdicts.on_library(name, [example]) for name in gpu_verdicts.LIBRARIES]
    assert [verdict.partition(":")[0] for verdict in found] == verdicts
