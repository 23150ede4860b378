"""Trains a stock GPT in bf16 with a table of items, whose rows and optimizer state stay in fp32.

torchrun --standalone --nproc-per-node 1 examples/megatron_gpt_bf16.py [--local]

With a GPU for each rank it uses them, and Transformer Engine's layers if that is installed.
`--local` picks Megatron's own layers, which take their norms from Apex if that is installed.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb import mcore

BATCH, LENGTH, VOCABULARY, WIDTH = 8, 16, 32, 64


class Model(GPTModel):
    def __init__(self, config: TransformerConfig, layer_spec: Any) -> None:
        super().__init__(config, layer_spec, VOCABULARY, LENGTH)
        self.items = de.Embedding(de.Table("items", WIDTH))

    def forward(self, items_BS: Tensor) -> Tensor:
        """Each position's loss at naming its item's category, which only the rows can learn."""
        positions_BS = torch.arange(LENGTH, device=items_BS.device).expand_as(items_BS)
        tokens_BS = torch.zeros_like(items_BS)
        hidden_SBH = self.embedding(tokens_BS, positions_BS) + self.items(items_BS.T)
        labels_BS = items_BS % VOCABULARY
        return super().forward(tokens_BS, positions_BS, None, hidden_SBH, labels=labels_BS)


def forward_step(batches: Iterator[Tensor], model: nn.Module) -> tuple[Tensor, Any]:
    return model(next(batches).cuda()), lambda losses: (losses.mean(), losses.mean().item())


on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) if on_gpus else mcore.enable_cpu()
dist.init_process_group("nccl" if on_gpus else "gloo")
parallel_state.initialize_model_parallel()
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)

bf16: dict[str, Any] = {"bf16": True, "params_dtype": torch.bfloat16}
config = TransformerConfig(num_layers=1, hidden_size=WIDTH, num_attention_heads=4, **bf16)
config.use_cpu_initialization = not on_gpus
config.finalize_model_grads_func = finalize_model_grads
if on_gpus and gpt_layer_specs.HAVE_TE and "--local" not in sys.argv:
    layer_spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
else:
    layer_spec = gpt_layer_specs.get_gpt_layer_local_spec()
gpt = Model(config, layer_spec).cuda()
ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
model = mcore.DistributedDataParallel(config, ddp_config, Float16Module(config, gpt))
optimizer_config = OptimizerConfig(lr=0.01, use_distributed_optimizer=True, **bf16)
optimizer = mcore.get_megatron_optimizer(optimizer_config, [model])
if dist.get_rank() == 0:
    layer = gpt.decoder.layers[0]
    parts = layer.mlp.linear_fc1, layer.pre_mlp_layernorm, optimizer.optimizer
    print(f"on {next(gpt.parameters()).device} with", *(type(part).__module__ for part in parts))

torch.manual_seed(dist.get_rank())
for step in range(41):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(torch.randint(200, (2, BATCH, LENGTH)) * 1_000_000_007),
        model=model,
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
        forward_only=False,
    )
    optimizer.step()
    rows = gpt.items.table.num_rows()  # collective, so every rank calls it
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step}: loss {sum(losses) / 2:.3f}, {rows} rows")
dist.destroy_process_group()
