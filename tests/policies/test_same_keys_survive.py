"""Long random histories of bounded tables, on any ranks and microbatches, against a plain dict."""

import random

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb import kernels
from tests.dict_table import DictTable
from tests.probes import ids
from tests.workload import rank_and_world

POLICIES = {
    "LRU": {"capacity": 900, "eviction": de.LRU()},
    "LFU": {"capacity": 900, "eviction": de.LFU()},
    "TTL": {"eviction": de.TTL(4)},
    "TTL by timestamps": {"capacity": 700, "eviction": de.TTL(250)},
    "custom": {"capacity": 900, "eviction": de.CustomScore()},
    "LFU, admitted": {
        "capacity": 100,
        "eviction": de.LFU(),
        "admission": de.MinFrequency(3, counters=500),
    },
}
KEYS = range(-3000, 3000)


def history(policy):
    rng = random.Random(policy)
    for step in range(30):
        keys = [
            int(rng.choice([-1, 1]) * 3000 * rng.random() ** 3) for _ in range(rng.randrange(600))
        ]
        scores = {
            "custom": [rng.randrange(-50, 50) for _ in keys],
            "TTL by timestamps": [100 * step + rng.randrange(150) for _ in keys],
        }.get(policy)
        yield keys, scores, rng.sample(KEYS, 100), rng.random() < 0.15


def _replay(policy, microbatches, options):
    rank, world = rank_and_world()
    options = {"init": de.Constant(), "optimizer": de.Adagrad(lr=1), **options}
    table = de.Table("t", 2, **options, **POLICIES[policy])
    embedding = de.Embedding(table)
    optimizer = de.EmbeddingOptimizer(embedding)
    for keys, scores, negatives, skipped in history(policy):
        for i in range(microbatches):
            part = slice(rank * microbatches + i, None, world * microbatches)
            output = embedding(
                ids(*keys[part]), scores=None if scores is None else ids(*scores[part])
            )
            (
                world * (output.sum() + embedding(ids(*negatives[part]), count=False).sum())
            ).backward()
        optimizer.zero_grad() if skipped else optimizer.step()
    stored = ids(*KEYS)[table.contains(ids(*KEYS))]
    return stored.tolist(), table.read(stored)[:, 1], table.scores(stored).tolist(), table.stats()


@pytest.mark.parametrize(
    ("world", "microbatches", "options"),
    [
        (1, 1, {}),
        (2, 2, {"exchange": de.Exchange(working_set_bytes=0)}),
        (3, 1, {}),
        (3, 1, {"sharding": de.ColumnWise()}),
        (2, 1, {"sharding": de.TableWise(rank=1)}),
        (2, 1, {"sharding": de.Replicated()}),
    ],
)
@pytest.mark.parametrize("policy", POLICIES)
def test_keys_rows_scores_and_statistics(ranks, policy, world, microbatches, options):
    model = DictTable(**POLICIES[policy])
    for keys, scores, negatives, skipped in history(policy):
        model.backward(keys, scores=scores)
        model.backward(negatives, count=False)
        model.skip() if skipped else model.step()
    assert model.stats["evictions"] > 100
    for keys, weights, scores, stats in ranks(world).run(_replay, policy, microbatches, options):
        assert keys == sorted(model.rows)
        assert scores == [model.rows[key].score for key in keys]
        torch.testing.assert_close(weights, torch.tensor([model.rows[key].weight for key in keys]))
        assert {name: getattr(stats, name) for name in model.stats} == model.stats


def _lowest_all_on_one_rank():
    table = de.Table("t", 1, capacity=1000, eviction=de.CustomScore())
    embedding = de.Embedding(table)
    optimizer = de.EmbeddingOptimizer(embedding)
    keys = torch.arange(1500)
    scores = keys + 10_000 * kernels.shard.owners(keys, 3)
    embedding(keys, scores=scores).sum().backward()
    optimizer.step()
    return torch.equal(table.contains(keys), scores >= scores.sort().values[500])


def test_the_lowest_rows_may_all_be_on_one_rank(ranks):
    assert ranks(3).run(_lowest_all_on_one_rank) == [True] * 3
