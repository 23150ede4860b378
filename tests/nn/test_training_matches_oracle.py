"""Layout never changes the result: any ranks and microbatches give the oracle's rows."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import megatron_dynemb as de
from tests import workload
from tests.probes import error_of, first_column, ids, zero_table


@pytest.mark.parametrize("microbatches", [1, 4])
@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("rule", workload.RULES)
def test_loss_norm_dense_weights_and_rows(ranks, rule, world, microbatches):
    results = ranks(world).run(workload.train, rule, microbatches)
    workload.assert_matches(results, workload.expected(rule))


def test_without_torch_distributed():
    assert not dist.is_initialized()
    workload.assert_matches([workload.train("Adam", 4)], workload.expected("Adam"))


def test_the_same_layout_twice_gives_the_same_bits(ranks):
    first, second = (ranks(3).run(workload.train, "Adam", 4) for _ in range(2))
    workload.assert_same_bits(first, second)


@pytest.mark.not_emulated("torch.compile would trace the device's own Python")
@pytest.mark.parametrize("world", [1, 2])
def test_under_torch_compile(ranks, world):
    results = ranks(world).run(workload.train, "Adam", 2, compiled=True)
    workload.assert_matches(results, workload.expected("Adam"))


def _key_seven():
    table, embedding, optimizer = zero_table(lr=0.1)
    embedding(ids(7, 7, 7)).sum().backward()
    optimizer.step()
    return table.num_rows(), first_column(table, 7)


def test_a_repeated_key_is_one_row_with_the_mean_over_ranks(ranks):
    assert ranks(2).run(_key_seven) == [(1, [pytest.approx(-0.3)])] * 2


def _only_rank_zero_has_ids():
    table, embedding, optimizer = zero_table()
    embedding(ids(5, 5, 5) if dist.get_rank() == 0 else ids()).sum().backward()
    optimizer.step()
    return table.stats(local=True).rows, first_column(table, 5)


def test_ranks_with_no_ids_and_ranks_that_own_none(ranks):
    assert sorted(ranks(3).run(_only_rank_zero_has_ids)) == [(0, [-1.0]), (0, [-1.0]), (1, [-1.0])]


def _sharded_in_halves():
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    table = de.Table(
        f"of group {dist.get_rank() > 0}", 1, init=de.Constant(), optimizer=de.SGD(lr=1)
    )
    embedding = de.Embedding(table)
    de.shard(embedding, groups[dist.get_rank() > 0])
    wrapped = nn.parallel.DistributedDataParallel(nn.Sequential(embedding, nn.Linear(1, 1)))
    assert "while DDP keeps one dense model" in error_of(de.EmbeddingOptimizer, wrapped)
    optimizer = de.EmbeddingOptimizer(embedding)
    (embedding(torch.arange(50)).sum() * (dist.get_rank() + 1)).backward()
    optimizer.step()
    return table.num_rows(), set(first_column(table, *range(50)))


def test_each_group_of_a_split_job_trains_its_own_table(ranks):
    assert ranks(3).run(_sharded_in_halves) == [(50, {-1.0}), (50, {-2.5}), (50, {-2.5})]
