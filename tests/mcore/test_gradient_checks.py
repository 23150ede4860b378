"""Megatron's checks and statistics of gradients include the tables."""

import logging
import math
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.optimizer import clip_grads

from tests.mcore import twin
from tests.mcore.cases import ITEMS, STEPS, TIED, Case, each, needs_0_21
from tests.mcore.job import Job, train

ZEROS = {"optimizer": {"log_num_zeros_in_grad": True}, "tokens": (3, 40)}


@each(
    {
        "tied_stages": Case(dp=2, pp=2, features=TIED, **ZEROS),
        "stage_without_table": Case(dp=2, pp=2, features=(ITEMS,), **ZEROS),
        "tensor": Case(dp=2, tp=2, **ZEROS, ddp={"use_distributed_optimizer": False}),
    }
)
def test_count_of_zeros_has_each_touched_row_once(megatron, case):
    """Masked tokens touch their rows with a gradient of exactly zero."""
    results, expected = megatron(case.ranks).run(train, case), twin.run(case)
    twin.assert_matches(case, results, expected)
    assert min(expected.zeros) > 100
    for result in results:
        assert [step.zeros for step in result.steps] == expected.zeros


def spoil_second_step(case, value):
    job = Job(case)
    job.scale_table_gradient(lambda: value if job.steps and dist.get_rank() == 1 else 1.0)
    job.step()
    with pytest.raises(RuntimeError) as error:
        job.step()
    return str(error.value)


@pytest.mark.parametrize(("value", "word"), [(math.nan, "NaN"), (math.inf, "Inf")])
def test_nan_check_names_the_table_on_every_rank(megatron, value, word):
    case = Case(dp=2, ddp={"check_for_nan_in_grad": True})
    for message in megatron(2).run(spoil_second_step, case, value):
        assert f"found {word} in the gradient of table 'items'" in message


def warnings_of_large_gradients(case):
    """Megatron learns what is usual from 100 batches. One more follows, then a spike."""
    job, spike = Job(case), []
    job.scale_table_gradient(lambda: 1e6 if spike else 1.0)
    logger = logging.getLogger("megatron.core.rerun_state_machine")
    logger.addHandler(handler := logging.Handler(logging.WARNING))
    with mock.patch.object(handler, "emit") as emit:
        for batch in range(102):
            spike += [True] * (batch == 101)
            job.zero_grad()
            job.forward_backward([iter(job.microbatches(0))], 1)
    logger.removeHandler(handler)
    return [call.args[0].getMessage() for call in emit.call_args_list]


def test_large_gradient_check_reports_a_spike_and_not_a_frozen_table(megatron):
    case = Case(microbatches=1, frozen=("tags",), ddp={"check_for_large_grads": True})
    (messages,) = megatron(1).run(warnings_of_large_gradients, case)
    (message,) = [message for message in messages if "unexpectedly large" in message]
    assert "table 'items'" in message


def spike_in_step_2(case):
    job = Job(case)
    job.scale_table_gradient(lambda: 1e6 if len(job.steps) == 2 and dist.get_rank() == 1 else 1.0)
    return job.train()


@needs_0_21
def test_a_table_alone_can_pass_the_skip_threshold(megatron):
    case = Case(
        dp=2,
        pp=2,
        features=(ITEMS,),
        skipped_steps=(2,),
        optimizer={"grad_norm_skip_threshold": 50},
    )
    results = megatron(4).run(spike_in_step_2, case)
    twin.assert_matches(case, results)
    assert all(result.steps[2].norm > 50 for result in results)


@needs_0_21
def test_tables_join_the_main_norm_when_the_indexer_has_its_own_clip(megatron):
    case = Case(dp=2, optimizer={"dsa_indexer_clip_grad": 1.0})
    twin.assert_matches(case, megatron(2).run(train, case))


def multi_tensor_arguments(case):
    """What reaches `multi_tensor_applier`, which is Transformer Engine's or Apex's if installed."""
    job, seen = Job(case), []

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name == "local_multi_tensor_applier":
            operation, tensors = frame.f_locals["op"], frame.f_locals["tensor_lists"][0]
            seen.extend((operation.__name__, tensor) for tensor in tensors)

    for step in range(STEPS):
        job.gradients(step)
        sys.setprofile(watch)
        job.update()
        sys.setprofile(None)
    return {(name, t.dtype, t.is_contiguous(), t.numel() > 0) for name, t in seen}


@pytest.mark.skipif(
    clip_grads.multi_tensor_applier is not getattr(clip_grads, "local_multi_tensor_applier", None),
    reason="the fused kernels themselves are here, and check their arguments",
)
def test_fused_kernels_get_contiguous_non_empty_fp32(megatron):
    """The first stage has only a table, so all that it hands over is ours. One rank owns no row."""
    case = Case(
        dp=2, pp=2, features=(ITEMS,), dense_layers=(2, 3), num_keys=1, dtype=torch.bfloat16
    )
    operations = "local_multi_tensor_l2_norm", "local_multi_tensor_scale"
    for seen in megatron(4).run(multi_tensor_arguments, case):
        assert seen == {(name, torch.float32, True, True) for name in operations}
