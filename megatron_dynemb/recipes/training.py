"""The training loop: Megatron's own schedule, optimizer and scheduler, with tables beside them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor

from megatron_dynemb import mcore
from megatron_dynemb.recipes import resuming
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.batches import Histories, Negatives, training_steps
from megatron_dynemb.recipes.config import TrainConfig
from megatron_dynemb.recipes.next_basket import NextBasketModel


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """The same on every rank. `grad_norm` covers the table and the dense parameters."""

    step: int
    loss: float
    grad_norm: float


class _Chunk(MegatronModule):
    """What Megatron's schedules ask of a model."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: TransformerConfig, model: NextBasketModel) -> None:
        super().__init__(config)
        self.model = model

    def set_input_tensor(self, input_tensor: object) -> None:
        """The model is one pipeline stage, so no earlier stage hands it a tensor."""

    def forward(self, histories: Histories, negatives: Negatives) -> Tensor:
        return self.model(histories, negatives)


def train(
    history: Baskets, config: TrainConfig, on_step: Callable[[StepResult], None]
) -> NextBasketModel:
    """Build a model and train it. Collective over all ranks, after `initialize_model_parallel`."""
    torch.manual_seed(config.seed)
    model = NextBasketModel(config.model, seed=config.seed)
    transformer_config = TransformerConfig(
        num_layers=config.model.blocks,
        hidden_size=config.model.dim,
        num_attention_heads=config.model.heads,
        use_cpu_initialization=True,
        # Microbatches hold very different numbers of baskets, and each basket should count once.
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    chunk = mcore.DistributedDataParallel(
        transformer_config,
        DistributedDataParallelConfig(use_distributed_optimizer=True),
        _Chunk(transformer_config, model),
    )
    optimizer_config = OptimizerConfig(
        lr=config.lr, min_lr=0.0, weight_decay=config.weight_decay, use_distributed_optimizer=True
    )
    optimizer = mcore.get_megatron_optimizer(optimizer_config, [chunk])
    scheduler = _cosine_schedule(optimizer, config)
    forward_backward = get_forward_backward_func()

    group = parallel_state.get_data_parallel_group()
    torch.manual_seed(config.seed + 1 + group.rank())  # Equal weights, but different dropout.
    done = resuming.saved_step(config)
    if config.checkpoint is not None and done:
        progress = mcore.load(chunk, [optimizer, scheduler], config.checkpoint)
        resuming.restore_random_state(progress, config)
    steps = training_steps(history, config, rank=group.rank(), ranks=group.size())
    for step, microbatches in enumerate(itertools.islice(steps, done, None), start=done + 1):
        chunk.zero_grad_buffer()
        optimizer.zero_grad()
        reports = forward_backward(
            forward_step_func=_forward_step,
            data_iterator=iter(microbatches),
            model=[chunk],
            num_microbatches=len(microbatches),
            seq_length=config.model.max_baskets,
            micro_batch_size=max(len(histories.lengths_B) for histories, _ in microbatches),
        )
        _, grad_norm, _ = optimizer.step()
        scheduler.step(increment=1)

        totals = torch.stack([report["loss and baskets"] for report in reports]).sum(0)
        dist.all_reduce(totals, group=group)
        loss = totals[0] / totals[1]
        if not loss.isfinite():
            raise FloatingPointError(f"the loss is {loss} at step {step}: lower the learning rate")
        if config.checkpoint is not None and (
            step % config.save_interval == 0 or step == config.steps
        ):
            progress = resuming.progress_after(step, config)
            mcore.save(chunk, [optimizer, scheduler], config.checkpoint, extra=progress)
        on_step(StepResult(step=step, loss=float(loss), grad_norm=float(grad_norm)))
    return model


def _forward_step(
    microbatches: Iterator[tuple[Histories, Negatives]], chunk: torch.nn.Module
) -> tuple[Tensor, Callable[[Tensor], Any]]:
    return chunk(*next(microbatches)), _loss


def _loss(losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    total = losses.sum()
    baskets = torch.tensor(len(losses), dtype=torch.int)
    return total, baskets, {"loss and baskets": torch.stack([total.detach(), baskets])}


def _cosine_schedule(optimizer: Any, config: TrainConfig) -> OptimizerParamScheduler:
    warmup_steps = int(config.steps * config.warmup_share)
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=config.lr,
        min_lr=0.0,
        lr_warmup_steps=warmup_steps,
        lr_decay_steps=config.steps,
        lr_decay_style="cosine",
        start_wd=config.weight_decay,
        end_wd=config.weight_decay,
        wd_incr_steps=config.steps,
        wd_incr_style="constant",
    )
