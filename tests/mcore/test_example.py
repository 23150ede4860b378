"""The scripts that users copy run as their docstrings say, and learn."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import devices

pytestmark = pytest.mark.not_emulated("the scripts pick their own device")

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, ranks, folder):
    devices.require_a_gpu_each(ranks)
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    command = [*torchrun, "--standalone", "--nproc-per-node", str(ranks), EXAMPLES / name]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done, [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]


def test_the_bf16_example_learns(tmp_path, device):
    done, losses = run("megatron_gpt_bf16.py", 1, tmp_path)
    assert f"on {'cuda:0' if device.type == 'cuda' else 'cpu'} with" in done.stdout
    assert losses[0] > 3 and losses[-1] < 0.1
    assert done.stdout.rstrip().endswith(" 200 rows")


def test_the_example_is_short_and_learns(tmp_path):
    assert len((EXAMPLES / "megatron_train.py").read_text().splitlines()) < 80
    done, losses = run("megatron_train.py", 2, tmp_path)
    assert losses[0] > 0.6
    assert losses[-1] < 0.1
    assert done.stdout.rstrip().endswith(" 500 rows")
    assert "leaked" not in done.stderr
