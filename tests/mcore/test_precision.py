"""Half precision keeps fp32 rows, and an overflow anywhere skips the step everywhere."""

import dataclasses
import math

import pytest
import torch
import torch.distributed as dist

from tests.mcore.cases import STEPS, TIED, Case, each
from tests.mcore.job import Job, train
from tests.mcore.twin import assert_matches

PLAIN = {"use_distributed_optimizer": False}
BF16 = {"dtype": torch.bfloat16}
FP16 = {
    "dtype": torch.float16,
    "optimizer": {"loss_scale_window": 2},
    "loss_scales": (256.0, 256.0, 512.0, 512.0, 1024.0),
}
# Megatron's hysteresis of 2 lowers the scale at the second overflow. A scaler that was updated
# twice in a step would lower it at the first.
OVERFLOWS = FP16 | {"skipped_steps": (1, 2), "loss_scales": (256.0, 256.0, 256.0, 128.0, 128.0)}


def tolerance(case):
    """The oracle makes the same casts, but adds fp32 gradients in another order.

    That can tip the rounding of a few weights, each by one unit of the half type. Rows or sums kept
    in that type would have every element off, which comes to about a fifth of its eps.
    """
    return torch.finfo(case.dtype).eps / 16


@each(
    {
        "bf16": Case(dp=2, **BF16),
        "bf16_plain_optimizer": Case(dp=2, **BF16, ddp=PLAIN),
        "fp16": Case(dp=2, **FP16),
        "fp16_plain_optimizer": Case(dp=2, **FP16, ddp=PLAIN),
        "fp16_constant_scale": Case(
            dp=2, dtype=torch.float16, optimizer={"loss_scale": 64.0}, loss_scales=(64.0,) * STEPS
        ),
        "bf16_tied_stages": Case(dp=2, pp=2, features=TIED, **BF16),
    }
)
def test_half_precision_reaches_the_oracle(megatron, case):
    assert_matches(case, megatron(case.ranks).run(train, case), tolerance=tolerance(case))


def overflow(case, side):
    """Trains with an inf in one gradient of rank 1, in the case's skipped steps."""
    job = Job(case)

    def factor():
        return math.inf if len(job.steps) in case.skipped_steps and dist.get_rank() == 1 else 1.0

    if side == "dense":
        next(job.modules[0].parameters()).register_hook(lambda grad: grad * factor())
    else:
        job.scale_table_gradient(factor)
    results, scalers = [], []
    for _ in range(STEPS):
        job.step()
        results.append(job.result())
        state = job.optimizer.state_dict()["grad_scaler"]
        scalers.append({name: float(value) for name, value in state.items()})
    return results, scalers


def tensors(result):
    weights = [weight for weight, _ in result.weights.values()]
    return weights + [tensor for pair in result.rows.values() for tensor in pair]


@each(
    {
        "data": Case(dp=2, **OVERFLOWS),
        "plain_optimizer": Case(dp=2, **OVERFLOWS, ddp=PLAIN),
        "stage_without_table": Case(dp=2, pp=2, features=TIED[:1], **OVERFLOWS, ddp=PLAIN),
    }
)
def test_an_overflow_on_either_side_skips_both(megatron, case):
    scalers = []
    for side in ("table", "dense"):
        histories, states = zip(*megatron(case.ranks).run(overflow, case, side), strict=True)
        assert_matches(case, [history[-1] for history in histories], tolerance=tolerance(case))
        for history in histories:
            assert all(map(torch.equal, tensors(history[0]), tensors(history[2])))
            assert not any(map(torch.equal, tensors(history[2]), tensors(history[3])))
        scalers += states
    assert all(states == scalers[0] for states in scalers)


def overflow_with_experts(case):
    job = Job(case)
    job.scale_table_gradient(lambda: math.inf if dist.get_rank() == 1 else 1.0)
    job.step()
    dense, experts, _ = job.optimizer.chained_optimizers
    return job.steps[0].updated, [float(child.get_loss_scale()) for child in (dense, experts)]


@pytest.mark.parametrize("ddp", [{}, PLAIN], ids=["distributed", "plain"])
def test_a_table_overflow_lowers_the_experts_scale_too(megatron, ddp):
    case = dataclasses.replace(Case(dp=2, ep=2, ddp=ddp, **FP16), optimizer={"hysteresis": 1})
    assert megatron(2).run(overflow_with_experts, case) == [(False, [128.0, 128.0])] * 2
