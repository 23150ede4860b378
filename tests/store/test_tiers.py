"""Under a budget the hottest rows are on the device, and no result changes.

On the CPU both tiers are host memory, and the policy is the same.
"""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import megatron_dynemb as de
from megatron_dynemb.store import pages, tiers
from tests import workload
from tests.checkpoint.scenario import Run
from tests.oracle import assert_rows_match, stored_rows
from tests.probes import error_of, first_column, ids, zero_table


def tiered(rows, dim=2, **options):
    return zero_table(dim, storage=de.Storage(device_bytes=rows * dim * 4), **options)


def train(embedding, optimizer, keys):
    embedding(keys).sum().backward()
    optimizer.step()


def device_tier_keys(table):
    """By the addresses of the rows, not by what the policy says of itself."""
    shard = table._sharded.shard
    keys, count = shard.take(range(len(shard)))["keys"], sum(map(len, shard.weights._device_tier))
    return set(keys[:count].tolist())


def test_hot_rows_come_to_the_device_and_give_way_when_others_get_hot(monkeypatch):
    monkeypatch.setattr(tiers, "HALF_LIFE", 2)
    table, *parts = tiered(40)
    train(*parts, torch.arange(1000))
    assert device_tier_keys(table) == set(range(40))
    for hot in (range(500, 540), range(900, 940)):
        for step in range(16):
            passing = torch.arange(100, 120) + 20 * step
            train(*parts, torch.cat([ids(*hot).repeat(3), passing]))
        assert device_tier_keys(table) == set(hot)
    stats = table.stats()
    assert (stats.rows, stats.host_rows, stats.promotions) == (1000, 960, 80)
    assert first_column(table, 0, 100, 500, 900) == [-1, -3, -49, -49]


def test_rows_with_equal_use_counts_stay_where_they_are():
    table, *parts = tiered(10)
    for _ in range(20):
        train(*parts, torch.arange(30))
    assert device_tier_keys(table) == set(range(10)) and table.stats().promotions == 0


def test_rows_move_only_in_a_step_that_is_taken():
    table, embedding, optimizer = tiered(2)
    train(embedding, optimizer, torch.arange(10))
    hot = ids(7, 8).repeat(50)
    with torch.no_grad():
        embedding(hot)
    embedding(hot).sum().backward()
    optimizer.zero_grad()
    optimizer.step()
    embedding.prefetch(hot)
    embedding(hot).sum().backward()
    de.finalize_embedding_grads(embedding)
    assert device_tier_keys(table) == {0, 1}
    optimizer.step()
    assert device_tier_keys(table) == {7, 8}


@pytest.mark.parametrize(("budget", "device_rows"), [(0, 0), (59, 0), (6000, 100), (10**9, 5000)])
def test_the_budget_covers_rows_and_their_state(monkeypatch, budget, device_rows):
    monkeypatch.setattr(pages, "PAGE_BYTES", 1024)
    table = de.Table("t", 5, storage=de.Storage(device_bytes=budget))
    keys = torch.arange(5000)
    table.write(keys, rows := torch.randn(5000, 5))
    de.EmbeddingOptimizer(de.Embedding(table))  # Adam's state takes two thirds of the budget
    fields = [table._sharded.shard.fields[name] for name in ("weights", "state")]
    on_device = [page for field in fields for page in field._device_tier]
    on_host = [page for field in fields for page in field._host_tier]
    assert sum(page.nbytes for page in on_device) <= budget
    assert {page.device for page in on_device} <= {table.device}
    assert all(page.is_cpu and (table.device.type == "cpu" or page.is_pinned()) for page in on_host)
    assert table.stats().host_rows == 5000 - device_rows
    assert torch.equal(table.read(keys), rows)


operations = st.tuples(
    st.sampled_from(["write", "erase", "train", "train"]),
    st.lists(st.integers(0, 150), max_size=90),
)


@given(st.integers(0, 80), st.lists(operations, max_size=8))
def test_any_budget_gives_the_bits_of_none(rows, script):
    results = []
    for budget in (None, rows * 30):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pages, "PAGE_BYTES", 128)
            storage = de.Storage(dtype=torch.bfloat16, device_bytes=budget)
            table = de.Table("t", 3, storage=storage, capacity=100, eviction=de.LFU())
            optimizer = de.EmbeddingOptimizer(embedding := de.Embedding(table), lr=0.1)
        for operation, keys in [("write", [*range(90)]), *script, ("train", [*range(70, 90)])]:
            if operation == "write":
                table.write(ids(*keys), ids(*keys)[:, None].expand(-1, 3) / 7)
            elif operation == "erase":
                table.erase(ids(*keys))
            else:
                embedding(ids(*keys, *keys[:9] * 4)).square().sum().backward()
                optimizer.step()
        results.append((stored_rows(table), table.scores(torch.arange(151))))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def _train_under_a_budget(shardings):
    with pytest.MonkeyPatch.context() as patch:
        table = de.Table
        storage = de.Storage(device_bytes=500)
        patch.setattr(
            de, "Table", lambda *args, **options: table(*args, storage=storage, **options)
        )
        return workload.train("Adam", 2, shardings=shardings, schedule=workload.look_ahead)


@pytest.mark.parametrize("sharding", [de.RowWise(), de.ColumnWise(), de.Replicated()], ids=repr)
def test_on_several_ranks_rows_match_the_oracle(ranks, sharding):
    results = ranks(3).run(_train_under_a_budget, [sharding] * 2)
    workload.assert_matches(results, workload.expected("Adam"))
    assert all(stats.host_rows > 0 for stats in results[0].stats.values())
    assert sum(stats.promotions for stats in results[0].stats.values()) > 0


def _order_of_uneven_columns():
    table, *parts = zero_table(5, sharding=de.ColumnWise(), storage=de.Storage(device_bytes=120))
    train(*parts, torch.arange(100))
    train(*parts, torch.arange(60, 100).repeat(9))
    return torch.cat([keys for keys, _ in table.local_rows()]).tolist()


def test_parts_of_different_widths_keep_one_order_of_rows(ranks):
    """Checkpoints join the parts by row number."""
    narrow, wide = ranks(2).run(_order_of_uneven_columns)
    assert narrow == wide != sorted(wide)


def test_checkpoints_and_copies_do_not_depend_on_the_budget(tmp_path):
    whole = Run().train(0, 6)
    first = Run(storage=de.Storage(device_bytes=48 * 7)).train(0, 3)
    assert first.model.items.stats().promotions > 0
    assert_rows_match(
        stored_rows(copy.deepcopy(first.model.items)), stored_rows(first.model.items), 0
    )
    de.save(first.model, first.trainers, tmp_path / "saved")
    for budget in (None, 0, 48 * 30):
        second = Run(storage=de.Storage(device_bytes=budget))
        de.load(second.model, second.trainers, tmp_path / "saved")
        second.train(3, 6)
        assert_rows_match(stored_rows(second.model.items), stored_rows(whole.model.items), 0)


@pytest.mark.parametrize("budget", [-1, 1.5, "1GB", True])
def test_a_budget_that_is_no_number_of_bytes_is_refused(budget):
    message = error_of(de.Table, "t", 2, storage=de.Storage(device_bytes=budget))
    assert "'t': Storage.device_bytes must be" in message


def test_torchs_rounding_of_pinned_blocks_wastes_little(monkeypatch, device):
    if device.type == "cpu":
        pytest.skip("only a table on a GPU pins memory")
    monkeypatch.setattr(pages, "PAGE_BYTES", 2**14)
    shard = de.Table("t", 130, storage=de.Storage(device_bytes=0))._sharded.shard
    shard.reserve(20_000)
    storages = (page.untyped_storage() for page in shard.weights._host_tier)
    blocks = {storage.data_ptr(): storage.nbytes() for storage in storages}
    assert sum(1 << (size - 1).bit_length() for size in blocks.values()) < 1.125 * 20_000 * 520
