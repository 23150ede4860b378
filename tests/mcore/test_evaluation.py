"""Megatron's forward-only schedules inside `de.join`, between training steps."""

import pytest
import torch

import megatron_dynemb as de
from tests.mcore import cases, twin
from tests.mcore.cases import STEPS, TIED, Case
from tests.mcore.job import Job, Prefetching
from tests.oracle import OracleTable

UNSEEN_STEP = 20


def evaluate(job, counts):
    total = 0.0
    with torch.no_grad(), de.join(job.chunks):
        for index in range(counts[job.groups.dp.rank()]):
            batches = [iter(job.microbatches(UNSEEN_STEP + index))]
            total += job.forward_backward(batches, job.case.microbatches, forward_only=True)[0]
    return total


def train_with_evaluations(case, counts, job_class):
    job = job_class(case)
    for _ in range(STEPS):
        job.step()
        total = evaluate(job, counts)
    return job.result(), total


def expected_total(case, counts, trained):
    tables = {}
    for name, (keys, rows) in trained.rows.items():
        initial_values = case.initial_values(name)
        tables[name] = table = OracleTable(case.keys, initial_values, "SGD", lr=0.0)
        table.weight.data[table.index(keys)] = rows
    batches = (
        cases.split(case.batch(UNSEEN_STEP + index), case.dp, 1)[rank]
        for rank, count in enumerate(counts)
        for index in range(count)
    )
    return sum(twin.token_losses(case, trained.weights, tables, b).sum().item() for b in batches)


@pytest.mark.parametrize(
    ("case", "counts", "job_class"),
    [
        (Case(dp=3, microbatches=1), (3, 5, 0), Job),
        (Case(dp=2), (0, 1), Prefetching),
        (Case(dp=2, pp=2, features=TIED), (2, 1), Job),
    ],
    ids=["data", "prefetching", "tied_stages"],
)
def test_uneven_evaluation_gives_the_one_process_loss(megatron, case, counts, job_class):
    replies = megatron(case.ranks).run(train_with_evaluations, case, counts, job_class)
    results, totals = zip(*replies, strict=True)
    expected = twin.run(case)
    twin.assert_matches(case, results, expected)
    assert sum(totals) == pytest.approx(expected_total(case, counts, expected), rel=1e-5)
