"""When gradients travel, and the options of `de.Exchange` under a pipeline."""

import pytest
import torch

from tests.mcore import twin
from tests.mcore.cases import STEPS, TIED, Case, each, with_exchange
from tests.mcore.job import Job, train
from tests.mcore.traffic import select, watch

PIPELINE = {"dp": 2, "pp": 2, "microbatches": 4, "features": TIED}


def watched(megatron, case):
    """Each rank's events, from a run that reaches the oracle."""
    results, events = zip(*megatron(case.ranks).run(watch, case), strict=True)
    twin.assert_matches(case, results)
    return events


@each(
    {
        "data": Case(dp=2, microbatches=4),
        "two_chunks": Case(dp=2, pp=2, chunks=2, microbatches=4),
    }
)
def test_one_all_to_all_inside_finalize_and_none_in_backward(megatron, case):
    # In the pipeline, both tables are on the first stage, which is ranks 0 and 1.
    for events in watched(megatron, case)[:2]:
        sent = [(event.step, event.phase) for event in select(events, kind="gradients")]
        assert sent == [(step, "finalize") for step in range(STEPS)]
        assert select(events, phase="backward") == []


def test_sparse_exchange_is_in_flight_during_the_dense_reduction(megatron):
    for events in watched(megatron, Case(dp=2, tables=with_exchange(shared_memory=False))):
        kinds = [event.kind for event in select(events, step=1, phase="finalize")]
        between = kinds[kinds.index("gradients") + 1 : kinds.index("gradients awaited")]
        assert any("reduce_scatter" in kind for kind in between), kinds


def test_immediate_sends_in_every_backward(megatron):
    for events in watched(megatron, Case(**PIPELINE, tables=with_exchange(mode="immediate"))):
        assert len(select(events, step=0, phase="backward", kind="gradients")) >= 4


def test_buckets_bound_each_message(megatron):
    case = Case(dp=2, pp=2, tables=with_exchange(bucket_bytes=500))
    for events in watched(megatron, case):
        sizes = [event.size for event in select(events, step=0, kind="gradients")]
        assert len(sizes) > 2
        assert max(sizes) < 600  # whole rows are sent, so a bucket is only about its size


def test_scale_enters_the_norm_and_the_update(megatron):
    case = Case(**PIPELINE, tables=with_exchange(scale=3.0), tokens=(5, 90))
    twin.assert_matches(case, megatron(4).run(train, case))


def test_bf16_on_the_wire(megatron):
    wide, narrow = (
        Case(dp=2, pp=2, tables=with_exchange(dtype=dtype))
        for dtype in (torch.float32, torch.bfloat16)
    )
    results, events = zip(*megatron(4).run(watch, narrow), strict=True)

    def round_what_travels(rank, table, keys, grad):
        own_keys, _ = results[rank + 2 * (table == "tags")].rows[table]
        return grad.where(torch.isin(keys, own_keys)[:, None], grad.bfloat16().float())

    # The oracle adds in another order, which can tip a rounding. That changes one gradient by 2^-8,
    # and a step moves a row by a few hundredths of its size.
    expected = twin.run(narrow, on_the_wire=round_what_travels)
    twin.assert_matches(narrow, results, expected, tolerance=1e-4)
    sent = [
        sum(event.size for event in select(run[0], kind="gradients"))
        for run in (events, watched(megatron, wide))
    ]
    assert sent[0] < 0.7 * sent[1]  # keys travel too


def train_and_measure(case):
    job = Job(case)
    return job.train(), job.tables["items"].stats().working_set_peak_bytes


@pytest.mark.parametrize("chunks", [1, 2])
def test_working_set_bytes_lowers_the_peak(megatron, chunks):
    peaks = []
    for bound in (None, 1000):
        tables = with_exchange(working_set_bytes=bound)
        case = Case(**PIPELINE | {"microbatches": 6}, chunks=chunks, tables=tables)
        results, peak = zip(*megatron(4).run(train_and_measure, case), strict=True)
        twin.assert_matches(case, results)
        peaks.append(max(peak))
    assert peaks[1] < peaks[0] / 2
