"""The benchmarks run the workloads that they name, and check their rows. Nothing here is timed."""

import pytest
import torch

from tools.bench import sides, speed
from tools.bench.workloads import WORKLOADS, Sampler, Workload

SMALL = Workload(tables=2, rows=500, dim=8, bags=32, longest_bag=3)


@pytest.mark.parametrize(
    ("name", "ids", "distinct"), [("SEQ", 131_072, 41_000), ("POOL", 525_000, 145_000)]
)
def test_ids_in_a_step(name, ids, distinct):
    by_table = [
        torch.cat([f.rows for f in fs]) for fs in zip(*Sampler(WORKLOADS[name]).step(), strict=True)
    ]
    assert sum(map(len, by_table)) == pytest.approx(ids, rel=0.02)
    assert sum(len(rows.unique()) for rows in by_table) == pytest.approx(distinct, rel=0.02)


def test_rows_are_checked_against_torch(monkeypatch):
    comparison = speed.compare(SMALL, "Adagrad", steps=2)
    assert len(comparison.ours) == 2 and comparison.row_error < 1e-5
    monkeypatch.setattr(sides.Ours, "prepare", lambda self, step: lambda: None)
    with pytest.raises(SystemExit, match="our rows differ"):
        speed.compare(SMALL, "Adagrad", steps=2)
