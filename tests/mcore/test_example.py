"""The script that users copy runs as its docstring says, and learns."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "megatron_train.py"


def test_the_example_is_short_and_learns(tmp_path):
    assert len(SCRIPT.read_text().splitlines()) < 80
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    command = [*torchrun, "--standalone", "--nproc-per-node", "2", SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]
    assert losses[0] > 0.6
    assert losses[-1] < 0.1
    assert done.stdout.rstrip().endswith(" 500 rows")
    assert "leaked" not in done.stderr
