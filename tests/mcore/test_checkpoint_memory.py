"""The memory that stock `dist_checkpointing` takes for a table stays within what the docs say."""

import ctypes
import gc
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.checkpoint.test_streaming import figure
from tests.mcore.cases import ITEMS
from tests.mcore.test_checkpoints import Saving, case_of

ROWS = 2_400_000


def growth(action):
    """The peak of resident memory during the action, beyond what there was before it."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide some
    Path("/proc/self/clear_refs").write_text("5")
    before = figure("status", "VmRSS")
    action()
    return (figure("status", "VmHWM") - before) * 1024


def peaks(route, path):
    case = case_of(dp=2, features=(ITEMS,), tables={"items": {}})
    job = Saving(case).run(1)
    table = job.tables["items"]
    for keys in torch.arange(ROWS)[dist.get_rank() :: 2].split(100_000):
        table.write(keys, torch.ones(len(keys), table.dim))
    size = table._sharded.shard.bytes_for(table.stats(local=True).rows)
    saving, empty = growth(lambda: job.save(route, path)), Saving(case)
    loading = growth(lambda: empty.load(route, path))
    assert empty.tables["items"].num_rows() == table.num_rows()
    return 1 + saving / size, loading / size


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(("route", "bound"), [("streaming", 1.25), ("stock", 4.0)])
def test_peak_memory_over_the_tables_size(megatron, tmp_path, route, bound):
    saving, loading = map(max, zip(*megatron(2).run(peaks, route, tmp_path), strict=True))
    print(f"\n{route}: saving {saving:.2f}, loading {loading:.2f}")
    assert max(saving, loading) <= bound
