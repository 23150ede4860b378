"""Starting a table from an `nn.Embedding`."""

from unittest import mock

import pytest
import torch
from torch import nn

import megatron_dynemb as de
from megatron_dynemb.checkpoint import dense
from tests.oracle import merge_rows, stored_rows
from tests.probes import error_of, traffic, zero_table
from tests.workload import rank_and_world

pytestmark = pytest.mark.timeout(120)


def weight():
    torch.manual_seed(0)
    return nn.Embedding(100, 4).weight


def start_from(layout):
    rank, _ = rank_and_world()
    table, *_ = zero_table(4)
    begin, end = [(0, 45), (45, 45), (40, 100)][rank]
    sliced = weight()[begin:end].clone()
    sliced[: 5 * (rank == 2)] = 9  # the rows that rank 0 has too
    mine, first_key = {
        "everywhere": (weight(), 0),
        "on the last rank": (weight() if rank == 2 else None, 0),
        "in slices": (sliced, begin),
    }[layout]
    with mock.patch.object(dense, "BATCH_BYTES", 7 * 16), traffic() as calls:
        de.import_dense(table, mine, first_key=first_key)
    return stored_rows(table), [call.sent_bytes for call in calls if call.kind == "rows"]


@pytest.mark.parametrize("layout", ["everywhere", "on the last rank", "in slices"])
def test_row_i_becomes_key_i_and_travels_once_in_batches(ranks, layout):
    rows, messages = zip(*ranks(3).run(start_from, layout), strict=True)
    torch.testing.assert_close(merge_rows(rows), (torch.arange(100), weight()), rtol=0, atol=0)
    assert max(map(max, messages)) == 7 * 16
    assert sum(map(sum, messages)) == (105 if layout == "in slices" else 100) * 16


def test_a_bfloat16_weight_may_end_at_the_largest_key():
    table, rows = de.Table("t", 4), weight().bfloat16()
    de.import_dense(table, rows, first_key=2**63 - 100)
    assert table.read(torch.tensor([2**63 - 1])).equal(rows[-1:].float())
    assert "first_key must be" in error_of(de.import_dense, table, rows, first_key=2**63 - 99)


def bad_on_rank_1():
    table, *_ = zero_table(4)
    bad = [nn.Embedding(3, 4), torch.ones(3, 5), torch.ones(3, 4).long(), weight().to("meta")]
    mine = bad if rank_and_world()[0] else [weight()] * len(bad)
    return [error_of(de.import_dense, table, item) for item in mine], table.num_rows()


def test_a_bad_weight_on_one_rank_raises_on_all_before_any_row_is_stored(ranks):
    for errors, rows in ranks(2).run(bad_on_rank_1):
        causes = ["embedding.weight", "shape (rows, 4)", "torch.int64", "on meta"]
        assert all(cause in error for cause, error in zip(causes, errors, strict=True))
        assert rows == 0
