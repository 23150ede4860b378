"""Saving and loading take little memory beyond the table, and a rank reads only its share."""

import contextlib
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from megatron_dynemb.checkpoint import Checkpoint
from tests.ranks import Ranks

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
]

ROWS, DIM = 2_400_000, 16


def figure(file, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


def measured(fill, action, path):
    """The peak of memory over the table's size, the bytes read, and a digest of the rows."""
    table = de.Table("t", DIM)
    optimizer = de.EmbeddingOptimizer(table)
    de.save(table, optimizer, path / "warm")  # for imports and first-call buffers
    de.load(table, optimizer, path / "warm")
    empty = figure("status", "VmRSS")
    if fill:
        for keys in torch.arange(ROWS)[dist.get_rank() :: dist.get_world_size()].split(20_000):
            table.write(keys, (keys % 1000).float()[:, None].expand(-1, DIM))
    Path("/proc/self/clear_refs").write_text("5")
    read, resident = figure("io", "rchar"), (figure("status", "VmRSS") - empty) * 1024
    action(table, optimizer, path / "table")
    peak, read = (figure("status", "VmHWM") - empty) * 1024, figure("io", "rchar") - read
    rows = table.stats(local=True).rows
    digest = sum(int((keys * values[:, -1].long()).sum()) for keys, values in table.local_rows())
    return peak / (resident if fill else table._sharded.shard.bytes_for(rows)), read, digest


def on_fresh_ranks(size, *args):
    """Memory that an earlier test has freed would hide what this one takes."""
    with contextlib.closing(Ranks(size)) as ranks:
        return zip(*ranks.run(measured, *args), strict=True)


def test_memory_and_reads_stay_near_a_ranks_share(tmp_path):
    peaks, _, saved = on_fresh_ranks(2, True, de.save, tmp_path)
    print(f"\nde.save on 2 ranks: {max(peaks):.2f}")
    assert max(peaks) <= 1.25
    size = Checkpoint(tmp_path / "table").table("t").bytes
    for ranks, full in [(3, False), (2, True)]:
        peaks, reads, loaded = on_fresh_ranks(ranks, full, de.load, tmp_path)
        print(f"de.load on {ranks} ranks, into {'full' if full else 'empty'}: {max(peaks):.2f}")
        assert sum(loaded) == sum(saved) > 0
        assert max(peaks) <= 1.25
        # Once to verify and once to load.
        assert reads == pytest.approx([2 * size / ranks] * ranks, rel=0.05)
