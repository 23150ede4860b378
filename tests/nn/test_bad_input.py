"""Bad ids, offsets or options get an error that names the table, and change nothing."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import megatron_dynemb as de
from tests.probes import error_of, first_column, ids, zero_table

THREE = ids(1, 2, 3)


def bag(table, *args, mode="sum", **options):
    return de.EmbeddingBag(table, mode=mode, **options)(*args)


def collection(table, features):
    return de.EmbeddingCollection({"f": de.Embedding(table)})(features)


BAD_CALLS = {
    "ids must be int64 or int32, not torch.float32": lambda t: de.Embedding(t)(THREE.float()),
    "ids must be int64 or int32, not torch.bool": lambda t: de.Embedding(t)(THREE.bool()),
    "ids must be a tensor, not list": lambda t: de.Embedding(t)([1, 2]),
    "ids are on meta": lambda t: de.Embedding(t)(THREE.to("meta")),
    "ids must be a dense tensor": lambda t: de.Embedding(t)(THREE.cpu().to_sparse()),
    "at most 2,147,483,647 ids": lambda t: de.Embedding(t)(ids(1).expand(2**31)),
    "offsets[2] is 1, after 2": lambda t: bag(t, THREE, ids(0, 2, 1)),
    "offsets[1] is 4, past the end of the 3 ids": lambda t: bag(t, THREE, ids(0, 4)),
    "offsets[1] is 9, past the end of the 3 ids": lambda t: bag(t, THREE, ids(0, 9, 2, 3)),
    "offsets must start at 0, not 1": lambda t: bag(t, THREE, ids(1, 2)),
    "offsets must start at 0, not -1": lambda t: bag(t, THREE, ids(-1, 2)),
    "offsets must be int64 or int32": lambda t: bag(t, THREE, torch.zeros(1)),
    "offsets must have 1 dimension": lambda t: bag(t, THREE, ids(0)[None]),
    "must at least be [0]": lambda t: bag(t, THREE, ids(), include_last_offset=True),
    "ids of shape (3,) need offsets": lambda t: bag(t, THREE),
    "ids with offsets must have 1 dimension": lambda t: bag(t, THREE[None], ids(0)),
    "weights must have shape (3,), not (2,)": lambda t: bag(t, THREE, ids(0), torch.ones(2)),
    "weights must be floating-point": lambda t: bag(t, THREE, ids(0), THREE),
    "weights need mode='sum'": lambda t: bag(t, THREE, ids(0), torch.ones(3), mode="mean"),
    "a Jagged brings its own": lambda t: bag(t, de.Jagged(THREE, ids(0, 3)), ids(0)),
    "in 'f', offsets[1] is 9": lambda t: collection(t, {"f": de.Jagged(THREE, ids(0, 9))}),
    "has no feature 'g'": lambda t: collection(t, {"f": THREE, "g": THREE}),
    "scores need eviction by": lambda t: de.Embedding(t)(THREE, scores=THREE),
    "count must be True or False": lambda t: de.Embedding(t)(THREE, count=0),
    "takes a dict": lambda t: collection(t, THREE),
}


def _bad_on_last_rank(problem):
    table, embedding, optimizer = zero_table(name="items")
    embedding(ids(1, 8)).sum().backward()
    if dist.get_rank() == dist.get_world_size() - 1:
        message = error_of(BAD_CALLS[problem], table)
    else:
        message = error_of(embedding, torch.arange(100, 120))
    assert embedding(torch.arange(100, 130)).abs().sum() == 0  # the failed lookup's keys, again
    embedding(ids(1)).sum().backward()
    optimizer.step()
    return message, table.num_rows(), first_column(table, 1, 8)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("problem", BAD_CALLS)
def test_every_rank_raises_and_the_step_goes_on(ranks, problem, world):
    for message, rows, values in ranks(world).run(_bad_on_last_rank, problem):
        assert "'items'" in message and problem in message
        assert ("(on rank 1)" in message) == (world == 2)
        assert (rows, values) == (2, [-2, -1])


BAD_OPTIONS = [
    ({"dim": 0}, "dim must be an integer from 1"),
    ({"dim": 8.0}, "dim must be an integer"),
    ({"dim": 2**40}, "dim must be an integer from 1 to 16777216"),
    ({"seed": "1"}, "seed must be an integer"),
    ({"init": "normal"}, "init must be de.Uniform() or"),
    ({"init": de.Normal(std=-1)}, "Normal.std must be at least 0"),
    ({"init": de.Uniform(low=1, high=0)}, "Uniform.high must be at least 1"),
    ({"init": de.Constant(value=float("nan"))}, "Constant.value must be finite"),
    ({"init": de.TruncatedNormal(low=1, high=2)}, "keeps less than 0.01%"),
    ({"optimizer": de.Adam}, "optimizer must be de.SGD() or"),
    ({"optimizer": de.SGD(lr=-1)}, "SGD.lr must be at least 0"),
    ({"optimizer": de.Adam(betas=(0.9, 1))}, "Adam.betas must be below 1"),
    ({"optimizer": de.Adam(betas=0.9)}, "Adam.betas must be two numbers"),
    ({"optimizer": de.Adagrad(eps=0)}, "Adagrad.eps must be above 0"),
    ({"optimizer": de.RowWiseAdagrad(clip="no")}, "RowWiseAdagrad.clip must be True or False"),
    ({"capacity": 0}, "capacity must be an integer from 1"),
    ({"eviction": "lru"}, "eviction must be de.LRU() or"),
    ({"eviction": de.TTL(0)}, "TTL.age must be an integer from 1"),
    ({"admission": 3}, "admission must be de.MinFrequency()"),
    ({"admission": de.MinFrequency(2, counters=0)}, "MinFrequency.counters must be"),
    ({"storage": de.Storage(dtype=torch.int8)}, "Storage.dtype must be"),
    ({"storage": de.Storage(reserve=True)}, "Storage.reserve needs a capacity"),
    ({"sharding": de.ColumnWise(parts=5)}, "ColumnWise.parts must be an integer from 1 to 4"),
    ({"sharding": de.Replicated(sync=de.Average(0))}, "Average.every must be"),
    ({"sharding": de.ColumnWise(), "exchange": de.Exchange(pooling="owner")}, "fetch rows"),
    ({"sharding": de.Replicated(), "exchange": de.Exchange(mode="immediate")}, "lookups are local"),
    ({"missing": "error"}, "missing must be 'initial' or 'zeros'"),
    ({"exchange": de.Exchange(mode="later")}, "Exchange.mode must be 'deferred' or 'immediate'"),
    ({"exchange": de.Exchange(shared_memory="no")}, "shared_memory must be 'auto', True or False"),
    ({"exchange": de.Exchange(dtype=torch.half)}, "Exchange.dtype must be"),
    ({"exchange": de.Exchange(bucket_bytes=-1)}, "Exchange.bucket_bytes must be an integer"),
    ({"exchange": de.Exchange(working_set_bytes=1e9)}, "working_set_bytes must be an integer"),
]


@pytest.mark.parametrize(("options", "problem"), BAD_OPTIONS)
def test_table_options(options, problem):
    with pytest.raises(de.TableError, match=f"^table 'items': .*{re.escape(problem)}"):
        de.Table("items", **{"dim": 4, **options})


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "min"},
        {"padding_idx": 2**63},
        {"include_last_offset": 1},
        {"max_norm": 1.0},
        {"scale_grad_by_freq": True},
        {"sparse": False},
        {"output_dtype": torch.int64},
        {"tp_input": "sharded"},
    ],
)
def test_module_options(options):
    with pytest.raises(de.TableError, match=f"^table 'items': {next(iter(options))}"):
        de.EmbeddingBag(de.Table("items", 4), **options)


def test_mistakes_of_habit_from_torch():
    embedding = de.Embedding(de.Table("items", 4))
    assert "takes a de.Table" in error_of(de.Embedding, 1000, 16)
    assert "pass the model itself" in error_of(de.EmbeddingOptimizer, embedding.parameters())
    assert "has no de.Table" in error_of(de.EmbeddingOptimizer, torch.nn.Linear(1, 1))
    assert "'items': lr must be at least 0" in error_of(de.EmbeddingOptimizer, embedding, lr=-1)
    assert "'items': it cannot move to meta" in error_of(embedding.to, "meta")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_would_lose_the_rows_is_refused():
    _, embedding, optimizer = zero_table(name="items")
    for trace in (
        torch.jit.trace,
        torch.export.export,
        lambda module, args: make_fx(module)(*args),
    ):
        assert "'items': a lookup cannot be traced" in error_of(trace, embedding, (THREE,))
    assert "'items': ids are fake" in error_of(embedding, FakeTensorMode().from_tensor(THREE))
    assert "'items': it cannot be pickled" in error_of(pickle.dumps, embedding)
    assert "cannot be copied" in error_of(copy.deepcopy, optimizer)


def test_numpy_integers_are_integers():
    table = de.Table("t", np.int64(2), seed=np.int32(1), capacity=np.int64(5))
    assert torch.equal(table.read(THREE), de.Table("t", 2, seed=1).read(THREE))
