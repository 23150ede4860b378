"""How Megatron reduces and steps the dense side does not change the result."""

import torch
from megatron.core import distributed
from megatron.core.distributed import finalize_model_grads

from megatron_dynemb.recipes.run.shared_gpu import DistributedDataParallelOverGloo
from tests.mcore.cases import TAGS, TIED, Case, Feature, each
from tests.mcore.job import Job, train
from tests.mcore.traffic import WatchedJob, select, watch
from tests.mcore.twin import assert_matches

PLAIN = {"use_distributed_optimizer": False}
OVERLAP = {"overlap_grad_reduce": True, "bucket_size": 200}
GATHER = {**OVERLAP, "overlap_param_gather": True}
INTERLEAVED = {"dp": 2, "pp": 2, "chunks": 2, "microbatches": 4}


@each(
    {
        "plain_optimizer": Case(dp=2, ddp=PLAIN),
        "average_in_collective": Case(dp=2, ddp={"average_in_collective": True}),
        "overlap_grad_reduce": Case(dp=2, microbatches=4, ddp=OVERLAP),
        "overlap_and_idle_table": Case(
            dp=2, ddp=OVERLAP, features=(Feature("items", 0, idle_steps=(0, 3)), TAGS)
        ),
        "overlap_param_gather": Case(dp=2, ddp=GATHER),
        "plain_experts": Case(dp=2, ep=2, ddp=PLAIN),
        "plain_tensor": Case(dp=2, tp=2, ddp=PLAIN),
        "plain_tied_stages": Case(dp=2, pp=2, features=TIED, ddp=PLAIN),
        "two_instances": Case(dp=4, ddp={"num_distributed_optimizer_instances": 2}),
        "overlap_interleaved": Case(**INTERLEAVED, features=TIED, ddp=GATHER),
        "gather_during_the_step": Case(
            **INTERLEAVED, ddp=GATHER, optimizer={"overlap_param_gather_with_optimizer_step": True}
        ),
    }
)
def test_option_reaches_the_oracle(megatron, case):
    assert_matches(case, megatron(case.ranks).run(train, case))


class SharingAGpu(WatchedJob):
    wrap = DistributedDataParallelOverGloo


def test_ranks_that_share_a_gpu_never_coalesce_their_parameters(megatron):
    case = Case(dp=2)
    results, events = zip(*megatron(2).run(watch, case, SharingAGpu), strict=True)
    assert_matches(case, results)
    kinds = {event.kind for event in select(events[0], phase="update")}
    assert {kind for kind in kinds if "allgather" in kind} == {"allgather_"}


class StockWrapper(WatchedJob):
    wrap = distributed.DistributedDataParallel


def test_megatrons_own_ddp_works_with_our_optimizer(megatron):
    case = Case(dp=2, tokens=(5, 90))
    results, events = zip(*megatron(2).run(watch, case, StockWrapper), strict=True)
    assert_matches(case, results)
    assert {event.phase for event in select(events[0], kind="gradients")} == {"finalize"}


class OwnLoop(WatchedJob):
    """No schedule: `no_sync` around all microbatches but the last."""

    def forward_backward(self, iterators, count):
        (model,), (batches,) = self.chunks, iterators

        def accumulate():
            token_losses, loss = self.forward_step(batches, model)
            total, tokens, report = loss(token_losses)
            (total / tokens / count).backward()
            return report

        with model.no_sync():
            reports = [accumulate() for _ in range(count - 1)]
        reports.append(accumulate())
        with self.during("finalize"):
            finalize_model_grads(self.chunks)
        return map(sum, zip(*reports, strict=True))


def test_no_sync_in_a_loop_of_ones_own(megatron):
    case = Case(dp=2, microbatches=3, ddp=OVERLAP)
    results, events = zip(*megatron(2).run(watch, case, OwnLoop), strict=True)
    assert_matches(case, results)
    assert [e.phase for e in select(events[0], step=1, kind="gradients")] == ["finalize"]


class Rerun(Job):
    """Runs another step's data first, and clears it as Megatron's rerun machinery does."""

    def gradients(self, step):
        count = self.case.microbatches_in(step)
        self.forward_backward([iter(self.microbatches(step + 10))], count)
        self.chunks[0].zero_grad_buffer()
        return self.forward_backward(self.iterators, count)

    def update(self):
        outcome = super().update()
        self.zero_grad()
        return outcome


@each({"data": Case(dp=2, tokens=(5, 90)), "tied_stages": Case(dp=2, pp=2, features=TIED)})
def test_a_rerun_leaves_no_trace(megatron, case):
    reruns, plain = (megatron(case.ranks).run(train, case, kind) for kind in (Rerun, Job))
    assert_matches(case, reruns)
    for rerun, result in zip(reruns, plain, strict=True):
        torch.testing.assert_close(rerun.rows, result.rows, rtol=0, atol=0)
