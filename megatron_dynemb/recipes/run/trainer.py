"""Trains a recipe's model and tables with Megatron's schedule, optimizer and scheduler."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb import mcore
from megatron_dynemb.checkpoint.exports import relay
from megatron_dynemb.checkpoint.reader import Checkpoint
from megatron_dynemb.comm import job as ranks
from megatron_dynemb.files import Location, locate
from megatron_dynemb.recipes.disk_arrays import release_pages
from megatron_dynemb.recipes.run.chunk import Chunk
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.recipe import Place, Recipe, to_device
from megatron_dynemb.recipes.run.settings import JobConfig, TrainConfig
from megatron_dynemb.recipes.run.shared_gpu import DistributedDataParallelOverGloo


class Trainer:
    """The constructor and every method but `epochs_in` are collective over all ranks."""

    def __init__(self, recipe: Recipe, training: TrainConfig, job: JobConfig) -> None:
        self.recipe, self.seed = recipe, training.seed
        self._batch_size, self._lr_scale = training.batch_size, training.lr_scale
        self.earlier = RunFolder(locate(training.init_from)) if training.init_from else None
        """The run that this one goes on from."""
        self.lr_factor = 1.0
        """Multiplies the scheduler's learning rates."""
        self.device = _start_megatron(job)
        precision = {
            "bf16": training.bf16,
            "params_dtype": torch.bfloat16 if training.bf16 else torch.float32,
        }
        config = _model_config(job, precision)
        self.place = Place(
            stage=parallel_state.get_pipeline_model_parallel_rank(),
            stages=job.pipeline_model_parallel_size,
            data_rank=parallel_state.get_data_parallel_rank(),
            data_ranks=parallel_state.get_data_parallel_world_size(),
            microbatches=job.microbatches,
            megatron=config,
        )
        # Tensor-parallel ranks all hold the last stage's output, and one of them reports it.
        self._reports = (
            self.place.is_last_stage and parallel_state.get_tensor_model_parallel_rank() == 0
        )

        torch.manual_seed(training.seed)
        self.model = recipe.build(self.place).to(self.device)
        has_tables = any(isinstance(module, de.Table) for module in self.model.modules())
        self._prefetches = has_tables and hasattr(self.model, "prefetch")
        self._chunk = Chunk(config, self.model, first=self.place.is_first_stage)
        shares_a_gpu = job.device == "cuda" and dist.get_backend() == "gloo"
        wrap = DistributedDataParallelOverGloo if shares_a_gpu else mcore.DistributedDataParallel
        self._wrapped = wrap(
            config,
            DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True),
            Float16Module(config, self._chunk) if training.bf16 else self._chunk,
        )
        optimizer_config = OptimizerConfig(
            lr=training.lr,
            min_lr=0.0,
            weight_decay=training.weight_decay,
            adam_beta2=training.adam_beta2,
            clip_grad=training.clip_grad,
            use_distributed_optimizer=True,
            **precision,
        )
        self._optimizer = mcore.get_megatron_optimizer(optimizer_config, [self._wrapped])
        self._scheduler = _scheduler(self._optimizer, training, training.steps_for(recipe.examples))

    def epochs_in(self, steps: int) -> float:
        return steps * self._batch_size / self.recipe.examples

    def step(self, step: int) -> dict[str, float]:
        """Runs one training step. Every rank gets the same loss, grad norm and learning rate."""
        # Seeding each step leaves no random state to save. Tensor-parallel ranks share masks.
        entropy = [self.seed, step, self.place.data_rank, self.place.stage]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        microbatches = self.recipe.microbatches(self.model, self.place, step)
        release_pages()
        self._wrapped.train()
        self._wrapped.zero_grad_buffer()
        self._optimizer.zero_grad()
        reports = self._schedule(microbatches, _loss)
        factor = self.lr_factor * self._lr_scale
        lr = factor * self._scheduler.get_lr({})
        for group in self._optimizer.param_groups:
            group["lr"] = factor * self._scheduler.get_lr(group)
        _, grad_norm, _ = self._optimizer.step()
        self._scheduler.step(increment=1)

        totals = sum(reports if self._reports else [], torch.zeros(2, device=self.device))
        dist.all_reduce(totals)
        return {"loss": float(totals[0] / totals[1]), "grad_norm": float(grad_norm), "lr": lr}

    @torch.no_grad()
    def predict(self, microbatches: Sequence[Any]) -> list[list[Any]]:
        """See `recipe.Predict`."""
        self._wrapped.eval()
        outputs = self._schedule(
            microbatches, _prediction, forward_only=True, collect_non_loss_data=True
        )
        everyone = ranks.gather("gathering predictions", lambda: outputs if self._reports else None)
        return [each for each in everyone if each is not None]

    def save(self, path: Location, extra: dict[str, Any]) -> None:
        mcore.save(self._wrapped, [self._optimizer, self._scheduler], path, extra=extra)

    def load(self, path: Location) -> Any:
        """Returns the `extra` that was saved."""
        return mcore.load(self._wrapped, [self._optimizer, self._scheduler], path)

    def go_on_from(self, run: RunFolder) -> None:
        """Takes a run's weights, rows and optimizer state. Rates and their schedule stay ours."""
        ours = [
            {name: value for name, value in group.items() if name not in ("params", "step")}
            for group in self._optimizer.param_groups
        ]
        mcore.load(self._wrapped, self._optimizer, run.checkpoint)
        for group, settings in zip(self._optimizer.param_groups, ours, strict=True):
            group.update(settings)
        relay.adopt(self._wrapped, run.tables)

    def export(self, folder: RunFolder) -> dict[str, Tensor]:
        """Exports the tables as the run's checkpoint has them. Returns the whole dense weights."""
        # The same checkpoint gives the same token, so exporting again breaks no chain of deltas.
        token = ranks.first("exporting", lambda: Checkpoint(folder.checkpoint).folder.name)
        relay.export_with_delta(self._wrapped, folder.tables, folder.delta, token.partition("-")[2])
        return self._chunk.gather_dense_weights(contributes=self.place.data_rank == 0)

    def _schedule(self, microbatches: Sequence[Any], finish: Any, **options: bool) -> list[Any]:
        def forward_step(batches: Iterator[Any], chunk: nn.Module) -> tuple[Tensor, Any]:
            microbatch, handles = next(batches)
            return chunk(microbatch, *handles.values()), finish

        def ids_of(microbatch: Any) -> dict[nn.Module, Any]:
            return {self.model: (microbatch,)} if self._prefetches else {}

        on_device = (to_device(microbatch, self.device) for microbatch in microbatches)
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=mcore.prefetching(on_device, ids_of, handles=True),
            model=[self._wrapped],
            num_microbatches=len(microbatches),
            seq_length=1,  # Unused, as is micro_batch_size: stages exchange their shapes.
            micro_batch_size=1,
            **options,
        )


def _start_megatron(job: JobConfig) -> torch.device:
    if job.device == "cpu":
        mcore.enable_cpu()
    if not parallel_state.model_parallel_is_initialized():  # as it is after a rehearsal
        parallel_state.initialize_model_parallel(
            job.tensor_model_parallel_size, job.pipeline_model_parallel_size
        )
    return torch.device(torch.cuda.current_device())  # which CPU mode answers with "cpu"


def _model_config(job: JobConfig, precision: dict[str, Any]) -> TransformerConfig:
    return TransformerConfig(
        # A recipe builds its own layers, so these three only have to divide by the layout.
        num_layers=job.pipeline_model_parallel_size,
        hidden_size=job.tensor_model_parallel_size,
        num_attention_heads=job.tensor_model_parallel_size,
        tensor_model_parallel_size=job.tensor_model_parallel_size,
        pipeline_model_parallel_size=job.pipeline_model_parallel_size,
        pipeline_dtype=precision["params_dtype"],
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # The default refuses variable lengths, even unused.
        use_cpu_initialization=True,  # Gives the same initial weights in every layout.
        calculate_per_token_loss=True,  # Microbatches differ in size, and each loss counts once.
        finalize_model_grads_func=finalize_model_grads,
        **precision,
    )


def _scheduler(optimizer: Any, training: TrainConfig, steps: int) -> OptimizerParamScheduler:
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=training.lr,
        min_lr=0.0,
        lr_warmup_steps=int(steps * training.lr_warmup_fraction),
        lr_decay_steps=steps,
        lr_decay_style=training.lr_decay_style,
        start_wd=training.weight_decay,
        end_wd=training.weight_decay,
        wd_incr_steps=steps,
        wd_incr_style="constant",
    )


def _loss(losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    total = losses.sum()
    count = torch.tensor(losses.numel(), dtype=torch.int, device=losses.device)
    return total, count, torch.stack([total.detach(), count])


def _prediction(output: Any, non_loss_data: bool) -> Any:
    return to_device(output, torch.device("cpu"))
