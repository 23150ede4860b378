import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "torch_train.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.mark.not_emulated("the script picks its own device")
@pytest.mark.parametrize("launcher", [[], [*TORCHRUN, "--nproc-per-node=2"]], ids=["1", "2"])
def test_it_is_short_and_learns(launcher):
    assert len(EXAMPLE.read_text().splitlines()) < 80
    run = subprocess.run(
        [sys.executable, *launcher, EXAMPLE], capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", run.stdout)]
    assert losses[0] > 0.5 and losses[-1] < 0.02
    assert run.stdout.endswith("1000 rows\n")
