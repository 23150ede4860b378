"""A short `dynemb train` on the real data, from a folder that is not the checkout."""

import re
import subprocess
import sys


def test_a_short_run_learns_and_beats_popularity(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "megatron_dynemb.cli", "train", "--steps", "8"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("The Complete Journey: 1,469,307 purchases")
    assert "ranks 2, microbatches 4" in done.stdout

    first_loss, last_loss = map(float, re.findall(r"loss +(\S+)", done.stdout))
    assert last_loss < first_loss
    scores = {
        name: (float(hit), float(recall))
        for name, hit, recall in (line.rsplit(maxsplit=2) for line in done.stdout.splitlines()[-3:])
    }
    assert scores["most popular"] == (0.312, 0.081)
    assert scores["own most bought"] == (0.482, 0.136)
    assert scores["HSTU"][0] > 0.312
    assert scores["HSTU"][1] > 0.081
    assert list(tmp_path.iterdir()) == []
