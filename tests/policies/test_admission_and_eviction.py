import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from megatron_dynemb.store import memory, pages
from tests.probes import error_of, first_column, ids, zero_table


def train(embedding, optimizer, *keys, **options):
    embedding(ids(*keys), **options).sum().backward()
    optimizer.step()


def test_a_key_seen_only_without_counting_is_trained_and_evicted_on_time():
    table, *parts = zero_table(eviction=de.TTL(3))
    train(*parts, 1)
    for expected in (-2, -3, 0):
        train(*parts, 1, 2, count=False)
        assert first_column(table, 1, 2) == [expected, 0]
    assert table.num_rows() == 0


def test_evaluation_on_unseen_keys_leaves_a_full_table_alone():
    table, embedding, optimizer = zero_table(capacity=2, admission=de.MinFrequency(2))
    train(embedding, optimizer, 1, 1, 2, 2)
    with torch.no_grad():
        embedding(ids(1, 3, 3, 4, 4))
    train(embedding, optimizer, 3)
    assert table.scores(ids(1, 2, 3)).tolist() == [1, 1, -(2**63)]
    assert (table.stats().inserts, table.stats().evictions) == (2, 0)


def test_a_key_in_the_place_of_an_evicted_one_is_fresh():
    table = de.Table("t", 1, init=de.Constant(), optimizer=de.Adagrad(lr=1), capacity=1)
    embedding = de.Embedding(table)
    optimizer = de.EmbeddingOptimizer(embedding)
    for key in (1, 1, 2, 3, 1):
        train(embedding, optimizer, key)
    assert first_column(table, 1, 2, 3) == [-1, 0, 0]


def test_lfu_scores_are_uses_in_bags_too():
    table, _, optimizer = zero_table(eviction=de.LFU())
    de.EmbeddingBag(table, mode="max")(ids(1, 1, 1, 1, 2, 1).view(2, 3)).sum().backward()
    optimizer.step()
    assert table.scores(ids(1, 2)).tolist() == [5, 1]


def test_more_new_keys_than_the_capacity():
    table = de.Table("t", 2, capacity=3, optimizer=de.SGD(lr=1))
    embedding, keys = de.Embedding(table), torch.arange(10)
    optimizer, first = de.EmbeddingOptimizer(embedding), table.read(keys)
    output = embedding(keys)
    assert torch.equal(output, first)
    output.sum().backward()
    assert optimizer.clip_grad_norm_(100.0).item() == pytest.approx(20**0.5)
    optimizer.step()
    assert torch.equal(table.read(keys), first - (keys >= 7)[:, None].float())
    assert (table.num_rows(), table.stats().evictions) == (3, 7)


def test_keys_that_are_not_admitted_still_count_in_the_norm():
    table, embedding, optimizer = zero_table(1, admission=de.MinFrequency(5))
    embedding(ids(1, 1, 1)).sum().backward()
    assert optimizer.clip_grad_norm_(100.0) == 3
    optimizer.step()
    assert (table.num_rows(), table.stats().refusals) == (0, 1)


def test_a_collection_takes_count_and_scores_by_feature():
    table, _, optimizer = zero_table(eviction=de.CustomScore())
    collection = de.EmbeddingCollection(
        {name: de.Embedding(table) for name in ("seen", "negative")}
    )
    features = {"seen": ids(1, 1), "negative": ids(2)}
    collection.prefetch(features)
    assert "must have shape" in error_of(collection.prefetch, features, scores={"seen": ids(1)})
    outputs = collection(features, count={"negative": False}, scores={"seen": ids(-9, -7)})
    sum(output.sum() for output in outputs.values()).backward()
    optimizer.step()
    assert table.scores(ids(1, 2)).tolist() == [-7, -(2**63)]
    assert "'t': in 'seen', CustomScore needs scores=" in error_of(collection, features)
    assert "has no feature 'x'" in error_of(collection, features, count={"x": False})
    wrong = {"seen": ids(1)}
    assert "scores must have shape (2,)" in error_of(collection, features, scores=wrong)
    assert "do not go with count=False" in error_of(collection, features, count=False, scores=wrong)


def _missing_keys():
    table = de.Table("t", 1, init=de.Constant(value=5), missing="zeros")
    embedding, keys = de.Embedding(table), torch.arange(20)
    de.shard(embedding)
    table.write(ids(0), torch.ones(1, 1))
    training = embedding(keys)[:, 0].tolist()  # leaves initial values in the working set
    embedding.eval()
    refused = error_of(embedding, keys)
    with torch.no_grad(), de.join(embedding):
        if dist.get_rank() == 0:
            assert embedding(keys)[:, 0].tolist() == first_column(table, *keys) == [1] + [0] * 19
    return training, refused


@pytest.mark.parametrize("world", [1, 2])
def test_missing_keys_may_read_as_zeros_in_evaluation(ranks, world):
    for training, refused in ranks(world).run(_missing_keys):
        assert training == [1] + [5] * 19
        assert "cannot train after model.eval()" in refused


def test_a_reserved_table_never_grows():
    table, *parts = zero_table(8, capacity=5000, storage=de.Storage(reserve=True))
    size = table.stats().bytes
    for step in range(40):
        train(*parts, *range(300 * step, 300 * step + 300))
    assert (table.num_rows(), table.stats().bytes) == (5000, size)


def _too_large():
    return error_of(zero_table, 2**16, capacity=2**31, storage=de.Storage(reserve=True))


def test_a_capacity_that_cannot_fit_fails_at_set_up(ranks):
    for message in ranks(2).run(_too_large):
        assert "table 't': reserving its capacity takes" in message and "are free" in message


def _out_of_memory_on_the_last_rank(operation):
    table, embedding, optimizer = zero_table(4, capacity=10_000)
    train(embedding, optimizer, *range(20))
    keys = torch.arange(3000)
    if operation == "step":
        embedding(keys).sum().backward()
    change = (
        optimizer.step if operation == "step" else lambda: table.write(keys, -torch.ones(3000, 4))
    )

    def greedy(size, dtype, device):  # the real allocator refuses, after the keys' pages have grown
        size = (2**50, 1) if dtype == torch.float32 else size
        return memory.allocate_for_table(size, dtype, device)

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == dist.get_world_size() - 1:
            patch.setattr(pages, "allocate_for_table", greedy)
        message = error_of(change)
    before = table.num_rows(), embedding(keys)[:, 0].tolist()
    change()
    return message, before, table.num_rows(), first_column(table, 0, 2999)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("operation", ["step", "write"])
def test_failing_to_allocate_changes_nothing_and_may_be_tried_again(ranks, operation, world):
    for message, before, rows, values in ranks(world).run(
        _out_of_memory_on_the_last_rank, operation
    ):
        assert "table 't': no memory to grow" in message
        assert before == (20, [-1] * 20 + [0] * 2980)
        assert (rows, values) == (3000, [-2 if operation == "step" else -1, -1])


def test_a_frozen_tables_keys_do_not_expire():
    table, embedding, optimizer = zero_table(eviction=de.TTL(2))
    train(embedding, optimizer, 1)
    embedding.requires_grad_(False)
    for _ in range(5):
        optimizer.step()
    assert table.num_rows() == 1


def test_written_rows_may_bring_their_timestamps():
    table, *parts = zero_table(eviction=de.TTL(100))
    table.write(ids(1, 2), torch.ones(2, 2), scores=ids(10**9 - 100, 10**9 - 99))
    train(*parts, 3, scores=ids(10**9))
    assert table.contains(ids(1, 2, 3)).tolist() == [False, True, True]


def test_a_row_that_its_type_cannot_hold_is_refused():
    table = de.Table("t", 1, storage=de.Storage(dtype=torch.half))
    assert "too large for torch.float16" in error_of(table.write, ids(1), torch.tensor([[1e5]]))
