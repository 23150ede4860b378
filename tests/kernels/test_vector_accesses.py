"""nvcc splits a 16-byte access without a word, so the hot kernels' PTX is read."""

import re
import subprocess
from pathlib import Path

import pytest

from tools import nvcc

CSRC = Path(__file__).parents[2] / "csrc"


@pytest.mark.parametrize(
    ("file", "name", "count"),
    [("pool", "CopyRows|PoolBag", 6), ("segmented_sum", "5Level", 1), ("update", "IfTouched", 3)],
)
def test_rows_are_loaded_and_stored_16_bytes_at_a_time(file, name, count, tmp_path):
    if not (compiler := nvcc.find()):
        pytest.skip("it needs nvcc")
    source, ptx = CSRC / "cuda" / f"{file}.cu", tmp_path / "out.ptx"
    flags = [*nvcc.FLAGS, f"-I{CSRC}", "-arch=sm_80", "-ptx"]
    subprocess.run([compiler, *flags, source, "-o", ptx], check=True)
    kernels = ptx.read_text().split(".entry ")[1:]
    hot = [kernel for kernel in kernels if re.search(name, kernel.partition("(")[0])]
    assert len(hot) == count
    for kernel in hot:
        assert re.search(r"\bld[.a-z]*\.v4\.\w32", kernel)
        assert re.search(r"\bst[.a-z]*\.v4\.\w32", kernel)
