"""Where tables sit in a pipeline, and tables that several stages or chunks share."""

import dataclasses

import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests.mcore.cases import ITEMS, TIED, WIDTH, Case, Feature, each
from tests.mcore.job import Job, train
from tests.mcore.twin import assert_matches
from tests.oracle import assert_rows_match, merge_rows

PLAIN = {"use_distributed_optimizer": False}
INTERLEAVED = {"pp": 2, "chunks": 2, "microbatches": 4}


@each(
    {
        "first_stage_only": Case(pp=2, features=(ITEMS,)),
        "last_stage_only": Case(pp=2, features=(Feature("items", 3),)),
        "no_dense_on_first": Case(pp=2, dense_layers=(2, 3)),
        "no_dense_on_last": Case(pp=2, dense_layers=(0, 1), ddp=PLAIN),
        "table_in_two_chunks": Case(
            dp=2, **INTERLEAVED, features=(ITEMS, Feature("items", 2)), tokens=(5, 90)
        ),
        "table_in_second_chunk": Case(dp=2, **INTERLEAVED, features=(Feature("items", 2),)),
        "no_dense_with_replicas": Case(dp=2, pp=2, dense_layers=(2, 3)),
        "middle_stage_only": Case(pp=4, microbatches=4, features=(Feature("items", 1),)),
    }
)
def test_any_stage_may_have_or_lack_a_table(megatron, case):
    assert_matches(case, megatron(case.ranks).run(train, case))


def test_a_model_without_dense_parameters(megatron):
    case = Case(dp=2, dense_layers=(), optimizer={"clip_grad": 0.02})
    assert_matches(case, megatron(2).run(train, case))


def assert_replicas_have_the_same_bits(case, results):
    stage_size = case.ranks // case.pp
    for first, last in zip(results[:stage_size], results[-stage_size:], strict=True):
        assert len(first.rows["items"][0]) > 0
        assert all(map(torch.equal, first.rows["items"], last.rows["items"]))


@each(
    {
        "data": Case(dp=2, pp=2, features=TIED, tokens=(5, 90)),
        "tensor": Case(tp=2, pp=2, features=TIED),
        "every_chunk": Case(**INTERLEAVED, features=tuple(Feature("items", i) for i in range(4))),
        "stages_between": Case(pp=4, microbatches=4, features=TIED),
        "one_side_idle": Case(pp=2, features=(ITEMS, Feature("items", 3, idle_steps=(1, 2)))),
    }
)
def test_tied_stages_train_one_table(megatron, case):
    results = megatron(case.ranks).run(train, case)
    assert_matches(case, results)
    assert_replicas_have_the_same_bits(case, results)


def test_tied_stages_admit_and_evict_as_one_rank_does(megatron):
    options = {"capacity": 100, "eviction": de.LFU(), "admission": de.MinFrequency(2)}
    alone = Case(features=TIED[:2], tables={"items": options})
    (expected,) = megatron(1).run(train, alone)
    assert 0 < len(expected.rows["items"][0]) <= 100
    case = dataclasses.replace(alone, tp=2, pp=2)
    results = megatron(4).run(train, case)
    assert_replicas_have_the_same_bits(case, results)
    assert_rows_match(merge_rows([r.rows["items"] for r in results[:2]]), expected.rows["items"])


def write_and_erase(case):
    job, rank = Job(case), dist.get_rank()
    job.step()
    table = job.tables["items"]
    table.write(torch.tensor([100 + rank, 7]), torch.full((2, WIDTH), rank + 1.0))
    stored = case.batch(0)[ITEMS][0, :1]
    table.erase(stored if rank == 3 else stored[:0])
    seen = table.read(torch.tensor([100, 101, 102, 103, 7]))[:, 0].tolist()
    return seen, bool(table.contains(stored)), job.train()


def test_write_and_erase_reach_both_tied_stages(megatron):
    case = Case(dp=2, pp=2, features=TIED)
    seen, still_there, results = zip(*megatron(4).run(write_and_erase, case), strict=True)
    assert seen == ([1.0, 2.0, 3.0, 4.0, 1.0],) * 4
    assert not any(still_there)
    assert_replicas_have_the_same_bits(case, results)
