"""One rank's training of a `Case`, written as a Megatron user writes it.

Without GPUs it needs CPU mode, which lasts for a process. So it runs only on the `megatron` ranks.
"""

import gc
import re
from typing import NamedTuple

import torch
from megatron.core import optimizer as stock
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import megatron_dynemb as de
from megatron_dynemb import mcore
from tests import devices
from tests.mcore import cases
from tests.mcore.cases import EXPERTS, LAYERS, STEPS
from tests.mcore.groups import groups_of
from tests.mcore.model import Chunk
from tests.oracle import stored_rows


def prepare_rank():
    if devices.current().type != "cuda":
        mcore.enable_cpu()
    gc.freeze()  # the imported modules, which would slow every `end_groups`


class Part(NamedTuple):
    """A tensor-parallel rank's part of a weight."""

    parts: int = 1
    dim: int = 0
    index: int = 0

    def of(self, whole):
        return whole.chunk(self.parts, self.dim)[self.index]


class Step(NamedTuple):
    loss_sum: float
    tokens: int
    loss_scale: float
    updated: bool
    norm: float | None
    zeros: float | None


class Result(NamedTuple):
    stage: int
    steps: list
    weights: dict
    rows: dict


class Job:
    chunk_class = Chunk
    wrap = mcore.DistributedDataParallel
    get_optimizer = staticmethod(mcore.get_megatron_optimizer)

    def __init__(self, case):
        self.case, self.groups, self.steps = case, groups_of(case), []
        self.passed_groups = {"pg_collection": self.groups} if case.own_groups else {}
        self.precision = {"bf16": case.dtype == torch.bfloat16, "fp16": case.dtype == torch.float16}
        self.precision["params_dtype"] = case.dtype
        self.config = config = TransformerConfig(**self._model_options())
        options = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True, **case.ddp}
        self.ddp_config = DistributedDataParallelConfig(**options)
        self.weights = {}
        self.modules = [self._new_chunk(index) for index in range(case.chunks)]
        self.chunks = [self.wrap_chunk(module) for module in self.modules]
        self.optimizer = self.new_optimizer()
        rates = cases.LR, cases.LR, cases.MIN_LR, 0, cases.DECAY_STEPS, "linear"
        decays = cases.START_DECAY, cases.END_DECAY, cases.DECAY_STEPS, "linear"
        self.scheduler = OptimizerParamScheduler(self.optimizer, *rates, *decays)
        config.grad_scale_func = self.optimizer.scale_loss
        if self.ddp_config.overlap_grad_reduce:
            no_syncs = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = no_syncs if case.chunks > 1 else no_syncs[0]
        self.iterators = [self.batches(module) for module in self.modules]

    def _model_options(self):
        case = self.case
        return {
            "num_layers": LAYERS,
            "hidden_size": cases.WIDTH,
            "ffn_hidden_size": cases.INNER,
            "num_attention_heads": 4,
            "add_bias_linear": False,
            "use_cpu_initialization": True,
            "tensor_model_parallel_size": case.tp,
            "sequence_parallel": case.sequence_parallel,
            "context_parallel_size": case.cp,
            "pipeline_model_parallel_size": case.pp,
            "virtual_pipeline_model_parallel_size": case.chunks if case.chunks > 1 else None,
            "pipeline_dtype": case.dtype,
            "deallocate_pipeline_outputs": True,
            "expert_model_parallel_size": case.ep or 1,
            "expert_tensor_parallel_size": 1,
            "num_moe_experts": case.ep and EXPERTS,
            "calculate_per_token_loss": case.tokens is not None,
            "finalize_model_grads_func": finalize_model_grads,
            **self.precision,
            **case.model,
        }

    def _new_chunk(self, index):
        """Also gives the dense weights their first values, and their names in the whole model."""
        case, groups = self.case, self.groups
        size = LAYERS // (case.pp * case.chunks)
        first = size * (index * case.pp + groups.pp.rank())
        vp_stage = index if case.chunks > 1 else None
        chunk = self.chunk_class(case, self.config, groups, range(first, first + size), vp_stage)
        chunk.cuda()
        offsets = {"layers": first, "experts": groups.ep.rank() * EXPERTS // (case.ep or 1)}
        whole = case.first_weights()
        for local, weight in chunk.named_parameters():
            name = re.sub(
                r"(layers|experts)\.(\d+)", lambda m: f"{m[1]}.{int(m[2]) + offsets[m[1]]}", local
            )
            cut = [dim for dim, n in enumerate(whole[name].shape) if n != weight.shape[dim]]
            part = Part(case.tp, cut[0], groups.tp.rank()) if cut else Part()
            weight.data.copy_(part.of(whole[name]))
            self.weights[name] = weight, part
        return chunk

    def wrap_chunk(self, module):
        if self.case.dtype != torch.float32:
            module = Float16Module(self.config, module)
        return self.wrap(self.config, self.ddp_config, module, **self.passed_groups)

    def new_optimizer(self):
        options = {
            "lr": cases.LR,
            "min_lr": cases.MIN_LR,
            "adam_beta1": cases.BETAS[0],
            "adam_beta2": cases.BETAS[1],
            "adam_eps": cases.EPS,
            "clip_grad": cases.CLIP,
            "initial_loss_scale": self.case.loss_scales[0],
            "use_distributed_optimizer": self.ddp_config.use_distributed_optimizer,
            "overlap_param_gather": self.ddp_config.overlap_param_gather,
            **self.precision,
            **self.case.optimizer,
        }
        gloo = not self.case.own_groups
        return self.get_optimizer(
            OptimizerConfig(**options), self.chunks, None, gloo, **self.passed_groups
        )

    @property
    def tables(self):
        found = (table for module in self.modules for table in module.modules())
        return {table.name: table for table in found if isinstance(table, de.Table)}

    def scale_table_gradient(self, factor):
        """Multiplies the gradient of one id of the first lookup by `factor()`, and no other."""

        def scale(grad):
            grad = grad.clone()
            grad[0, 0] *= factor()
            return grad

        def hook(module, args, rows):
            rows.register_hook(scale)

        for lookup in self.modules[0].layers[0].lookups:
            lookup.register_forward_hook(hook)

    def microbatches(self, step):
        case, groups = self.case, self.groups
        batch = cases.split(case.batch(step), case.dp, 1)[groups.dp.rank()]
        batch = cases.split(batch, case.cp, 0)[groups.cp.rank()]
        return cases.split(batch, case.microbatches_in(step), 1)

    def batches(self, module):
        """The data iterator of one chunk, for all steps."""
        return (batch for step in range(STEPS) for batch in self.microbatches(step))

    def forward_step(self, batches, chunk):
        batch = next(batches)

        def loss(token_losses):
            total, tokens = (token_losses * batch["mask"]).sum(), batch["mask"].sum().int()
            return total, tokens, (total.item(), int(tokens))

        # Float16Module leaves a dict alone, so the targets stay in fp32.
        return chunk(batch), loss

    def forward_backward(self, iterators, count, forward_only=False):
        """Returns the sum of this rank's losses, and the number of its tokens."""
        case, groups = self.case, dict(self.passed_groups)
        if groups and case.pp > 1:
            groups["p2p_communicator"] = P2PCommunicator(self.groups.pp, self.config)
        schedule = get_forward_backward_func(case.pp, case.chunks if case.chunks > 1 else None)
        reports = schedule(
            forward_step_func=self.forward_step,
            data_iterator=iterators,
            model=self.chunks,
            num_microbatches=count,
            seq_length=case.length,
            micro_batch_size=cases.SAMPLES // (case.dp * count),
            forward_only=forward_only,
            **groups,
        )
        return sum(total for total, _ in reports), sum(tokens for _, tokens in reports)

    def zero_grad(self):
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()

    def gradients(self, step):
        self.zero_grad()
        return self.forward_backward(self.iterators, self.case.microbatches_in(step))

    def update(self):
        return self.optimizer.step()

    def step(self):
        scale = float(self.optimizer.get_loss_scale())
        losses = self.gradients(len(self.steps))
        updated, norm, zeros = self.update()
        if updated:
            self.scheduler.step(1)
        self.steps.append(Step(*losses, scale, updated, norm and float(norm), zeros))

    def result(self):
        if self.ddp_config.overlap_param_gather:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
        weights = {name: (w.detach().clone(), part) for name, (w, part) in self.weights.items()}
        rows = {name: stored_rows(table) for name, table in self.tables.items()}
        return Result(self.groups.pp.rank(), list(self.steps), weights, rows)

    def train(self):
        while len(self.steps) < STEPS:
            self.step()
        return self.result()


class Prefetching(Job):
    def batches(self, module):
        return mcore.prefetching(super().batches(module), module.inputs)


class PrefetchingHandles(Job):
    def batches(self, module):
        pairs = mcore.prefetching(super().batches(module), module.inputs, handles=True)
        return (batch | {"handles": handles} for batch, handles in pairs)


class StockChain(Job):
    """The tables are sharded, but the optimizer is Megatron's own."""

    @staticmethod
    def get_optimizer(config, chunks, *args):
        mcore.attach(chunks)
        return stock.get_megatron_optimizer(config, chunks, *args)


def train(case, job_class=Job):
    return job_class(case).train()


def error_of(function, *args):
    """The message of the `TableError` that the call must raise."""
    try:
        function(*args)
    except de.TableError as error:
        return str(error)
    raise AssertionError("nothing was raised")
