"""`read`, `write`, `contains`, `erase` and their kin, on several ranks."""

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests import workload
from tests.oracle import merge_rows, stored_rows
from tests.probes import error_of, first_column, ids, zero_table


def _write_and_erase():
    rank = dist.get_rank()
    table, _, _ = zero_table(1)
    keys = ids(*workload.EDGE_KEYS, 100 + rank, 100 + rank)
    table.write(keys, torch.arange(7.0)[:, None] + 10 * rank + 1)
    table.erase(ids(101, 101, 999) if rank == 2 else ids())
    asked = ids(100 + rank, 999, -1, 102).view(2, 2).int()
    answers = table.contains(asked).tolist(), table.read(asked).tolist()
    return answers, table.num_rows(), table.stats().rows, stored_rows(table)


def test_ranks_pass_different_keys_and_the_lowest_ranks_first_write_wins(ranks):
    results = ranks(3).run(_write_and_erase)
    keys, rows = merge_rows([result[3] for result in results])
    stored = dict(zip(keys.tolist(), rows[:, 0].tolist(), strict=True))
    assert len(keys) == 7
    assert stored == dict(zip(workload.EDGE_KEYS, range(1, 6), strict=True)) | {100: 6, 102: 26}
    for rank, ((found, read), *counts, _) in enumerate(results):
        assert found == [[rank != 1, False], [True, True]]
        assert read == [[[stored.get(100 + rank, 0)], [0]], [[2], [26]]]
        assert counts == [7, 7]


def _refused(operation):
    table, embedding, optimizer = zero_table()
    odd = dist.get_rank() == 1
    keys = torch.arange(10)
    table.write(keys, torch.ones(10, 2))
    if operation.startswith("pending"):
        output = embedding(keys)
        if odd:
            output.sum().backward()
    bad_keys = keys.float() if odd else keys
    operations = {
        "read": lambda: table.read(bad_keys),
        "contains": lambda: table.contains(bad_keys),
        "erase": lambda: table.erase(bad_keys),
        "write": lambda: table.write(keys, torch.zeros(10, 2 + odd)),
        "pending write": lambda: table.write(keys, torch.zeros(10, 2)),
        "pending erase": lambda: table.erase(keys),
    }
    message = error_of(operations[operation])
    unchanged = first_column(table, *range(10)) == [1] * 10
    optimizer.step()
    return message, unchanged, first_column(table, 0)


@pytest.mark.parametrize(
    ("operation", "text"),
    [
        ("read", "keys must be int64"),
        ("contains", "keys must be int64"),
        ("erase", "keys must be int64"),
        ("write", "rows must have shape (10, 2), not (10, 3)"),
        ("pending write", "its rows cannot change while it has a gradient"),
        ("pending erase", "its rows cannot change while it has a gradient"),
    ],
)
def test_one_ranks_mistake_raises_on_all_and_changes_nothing(ranks, operation, text):
    for message, unchanged, stepped in ranks(2).run(_refused, operation):
        assert f"table 't': {text}" in message and "(on rank 1)" in message
        assert unchanged and stepped == [0.5 if operation.startswith("pending") else 1]


def _multiples_of_the_world_size():
    table, _, _ = zero_table(1)
    world = dist.get_world_size()
    keys = torch.arange(dist.get_rank(), 1_000_000, world) * world
    table.write(keys, torch.ones(len(keys), 1))
    return table.stats(local=True).rows


@pytest.mark.parametrize("world", [2, 3])
def test_a_million_multiples_of_the_world_size_spread_evenly(ranks, world):
    sizes = ranks(world).run(_multiples_of_the_world_size)
    assert sum(sizes) == 1_000_000 and max(sizes) <= 1.02 * min(sizes)


def test_local_rows_come_in_batches_and_notice_a_change():
    table = de.Table("t", 2**20)
    table.write(torch.arange(20), torch.arange(20.0)[:, None].expand(20, 2**20))
    batches = list(table.local_rows())
    assert [len(keys) for keys, _ in batches] == [8, 8, 4]
    assert all(torch.equal(rows[:, -1], keys.float()) for keys, rows in batches)
    reading = table.local_rows()
    next(reading)
    table.erase(ids(0))
    assert "changed while local_rows()" in error_of(next, reading)
