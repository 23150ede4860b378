"""Transformer Engine's norm kernel reads every tensor of a call as the type of the first."""

import sys

import pytest
import torch
from megatron.core.optimizer import clip_grads

from tests.mcore.cases import Case, each
from tests.mcore.job import Job

BF16 = {"dp": 2, "dtype": torch.bfloat16, "ddp": {"grad_reduce_in_fp32": False}}


def become_precision_aware(job):
    """Megatron makes such an optimizer only with Transformer Engine.

    What the norm sees of one is its option, and gradients that keep the model's type.
    """
    config = job.optimizer.config
    config.use_precision_aware_optimizer = True
    if "use_precision_aware_optimizer_no_fp8_or_ds_fp8" in vars(config):  # a property in 0.21
        config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True
    for child in job.optimizer.chained_optimizers[:-1]:
        for parameter in child.get_parameters():
            parameter.decoupled_grad = parameter.grad.bfloat16()


def norms_and_types(case):
    """The norm without the option and with it, and then the types in each call of the kernel."""
    job, calls = Job(case), []
    job.gradients(0)
    job.optimizer.prepare_grads()
    plain = float(job.optimizer.get_grad_norm())
    become_precision_aware(job)

    def listen(frame, event, _):
        if event == "call" and frame.f_code is clip_grads.get_grad_norm_fp32.__code__:
            calls.append({gradient.dtype for gradient in frame.f_locals["grads_for_norm"]})

    sys.setprofile(listen)
    try:
        return plain, float(job.optimizer.get_grad_norm()), calls
    finally:
        sys.setprofile(None)


# With `own_groups`, the dense norm is summed over the default group, as the tables' is.
@each({"global_groups": Case(**BF16), "own_groups": Case(**BF16, own_groups=True)})
def test_no_norm_call_mixes_the_tables_float32_with_bfloat16(megatron, case):
    for plain, aware, calls in megatron(2).run(norms_and_types, case):
        assert calls == [{torch.bfloat16}, {torch.float32}]
        assert aware == pytest.approx(plain, rel=2**-7)
