"""`mcore.prefetching` moves fetches earlier, and changes neither results nor traffic."""

import pytest
import torch

from tests.mcore.cases import ITEMS, STEPS, TIED, Case, Feature, each, with_exchange
from tests.mcore.job import Prefetching, PrefetchingHandles, train
from tests.mcore.traffic import WatchedJob, select, watch
from tests.mcore.twin import assert_matches


class WatchedModel(WatchedJob):
    def forward_step(self, batches, chunk):
        batch = next(batches)
        with self.during("model"):
            return super().forward_step(iter([batch]), chunk)


class WatchedPrefetching(WatchedModel, Prefetching):
    pass


class WatchedHandles(WatchedModel, PrefetchingHandles):
    pass


@each(
    {
        "one_rank": Case(),
        "changing_microbatches": Case(dp=2, microbatches=(4, 1, 2, 6, 3)),
        "idle_steps": Case(dp=2, features=(Feature("items", 0, idle_steps=(1, 3)),)),
        "frozen": Case(dp=2, frozen=("tags",)),
        "recompute": Case(dp=2, recomputed_layers=(2,)),
        "bounded": Case(dp=2, microbatches=4, tables=with_exchange(working_set_bytes=1000)),
        "immediate": Case(dp=2, tables=with_exchange(mode="immediate")),
        "tied_stages": Case(dp=2, pp=2, microbatches=4, features=TIED),
    }
)
@pytest.mark.parametrize("job_class", [Prefetching, PrefetchingHandles])
def test_prefetching_reaches_the_oracle(megatron, case, job_class):
    assert_matches(case, megatron(case.ranks).run(train, case, job_class))


def test_with_handles_the_model_itself_sends_nothing(megatron):
    case = Case(dp=2, microbatches=4)
    for _, events in megatron(2).run(watch, case, WatchedHandles):
        assert select(events, phase="forward", kind="keys")
        assert select(events, phase="model") == []


@each(
    {
        "one_microbatch": Case(dp=2, microbatches=1),
        "four_microbatches": Case(dp=2, microbatches=4),
        "table_in_two_chunks": Case(
            dp=2, pp=2, chunks=2, microbatches=4, features=(ITEMS, Feature("items", 2))
        ),
    }
)
def test_steady_state_sends_each_row_once_and_early(megatron, case):
    pool = megatron(case.ranks)
    results, runs = zip(*pool.run(watch, case, WatchedPrefetching), strict=True)
    assert_matches(case, results)
    plain_results, plain_runs = zip(*pool.run(watch, case), strict=True)
    for rank in range(2):
        events, plain = runs[rank], plain_runs[rank]
        torch.testing.assert_close(results[rank].rows, plain_results[rank].rows, rtol=0, atol=0)
        # The first step cannot know its length. From the second on, the last draw looks ahead.
        for step in range(2, STEPS):
            early = select(events, step=step - 1, phase="update", kind="rows")
            late = select(events, step=step, phase="forward", kind="rows")
            needed = select(plain, step=step, kind="rows")
            assert early
            assert sum(e.size for e in early + late) == sum(e.size for e in needed)
        assert select(events, phase="update", kind="keys") == []
        assert {event.kind for event in select(events, phase="model")} == {"handshake"}


def skip_the_third_step(case):
    job = Prefetching(case)
    job.scale_table_gradient(lambda: torch.inf if len(job.steps) == 2 else 1.0)
    return job.train()


def test_rows_routed_early_arrive_after_a_skipped_step_too(megatron):
    case = Case(dp=2, optimizer={"loss_scale": 8.0}, loss_scales=(8.0,) * STEPS, skipped_steps=(2,))
    assert_matches(case, megatron(2).run(skip_the_third_step, case))
