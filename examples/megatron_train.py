"""Trains a table and an MLP through Megatron's schedule and distributed optimizer.

torchrun --standalone --nproc-per-node 2 examples/megatron_train.py  # on GPUs if there are 2
"""

import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MegatronModule, TransformerConfig
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb import mcore


class Model(MegatronModule):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.items = de.EmbeddingBag(de.Table("items", dim=16))  # any int64 is a key
        self.head = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))

    def set_input_tensor(self, tensor: Tensor | None) -> None:
        """Megatron passes in the previous stage's output. This model has one stage."""

    def forward(self, baskets: Tensor) -> Tensor:
        return self.head(self.items(baskets))[:, 0]


def forward_step(batches: Iterator[Tensor], model: nn.Module) -> tuple[Tensor, Any]:
    baskets = next(batches).cuda()
    mostly_odd = (baskets % 2).sum(1) >= 2  # only the rows can learn which items are odd
    loss = nn.functional.binary_cross_entropy_with_logits(model(baskets), mostly_odd.float())
    return loss, lambda loss: (loss, loss.item())


on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) if on_gpus else mcore.enable_cpu()
dist.init_process_group("nccl" if on_gpus else "gloo")
parallel_state.initialize_model_parallel()
torch.manual_seed(0)  # the same dense weights on all ranks
config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=1)
config.finalize_model_grads_func = finalize_model_grads

# These two come from mcore and not from Megatron. They take the same arguments.
ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
model = mcore.DistributedDataParallel(config, ddp_config, Model(config).cuda())
optimizer_config = OptimizerConfig(lr=0.02, use_distributed_optimizer=True)
optimizer = mcore.get_megatron_optimizer(optimizer_config, [model])

torch.manual_seed(dist.get_rank())
for step in range(41):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(torch.randint(500, (4, 64, 3)) * 1_000_000_007),
        model=model,
        num_microbatches=4,
        seq_length=1,
        micro_batch_size=64,
        forward_only=False,
    )
    _, norm, _ = optimizer.step()  # one norm and one clip for the rows and the dense weights
    rows = model.module.items.table.num_rows()  # collective, so every rank calls it
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step}: loss {sum(losses) / 4:.3f}, gradient norm {norm:.3f}, {rows} rows")
dist.destroy_process_group()
