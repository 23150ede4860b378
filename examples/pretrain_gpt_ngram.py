"""Pretrain Megatron's GPT with a table that holds a row for every token trigram it meets.

Takes Megatron's own arguments; docs/pretrain.md has a command. It runs on GPUs if there are any,
unless it is given `--distributed-backend gloo`.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars
from megatron.training.datasets.providers import build_gpt_datasets

import megatron_dynemb as de
from megatron_dynemb.mcore import enable_cpu, pretrain  # was: from megatron.training import ...


def trigram_keys(tokens_BS: torch.Tensor) -> torch.Tensor:
    """Hash each token with the two before it. Overflow is harmless: any int64 is a key."""
    padded = torch.nn.functional.pad(tokens_BS + 1, (2, 0))
    return (padded[:, :-2] * 1_000_003 + padded[:, 1:-1]) * 1_000_003 + padded[:, 2:]


def add_trigram_rows(embedding: Any, _: Any, inputs: Any, hidden_SBH: torch.Tensor) -> Any:
    return hidden_SBH + embedding.ngrams(trigram_keys(inputs["input_ids"]).T)


def add_table(chunks: list[Any]) -> list[Any]:
    for gpt in chunks:
        if gpt.pre_process:
            table = de.Table("ngrams", gpt.config.hidden_size)
            gpt.embedding.ngrams = de.Embedding(table, tp_input="replicated")
            gpt.embedding.register_forward_hook(add_trigram_rows, with_kwargs=True)
    return chunks


def datasets(sizes: list[int], vp_stage: int | None = None) -> Any:
    return build_gpt_datasets(sizes, vp_stage, built_on_rank=lambda **_: True)


def masked_loss(mask_BS: torch.Tensor, losses_BS: torch.Tensor) -> Any:
    loss, tokens = (losses_BS.float() * mask_BS).sum(), mask_BS.sum().int()
    return loss, tokens, {"lm loss": torch.stack([loss.detach(), tokens])}


def forward_step(batches: Iterator[dict[str, torch.Tensor]], model: torch.nn.Module) -> Any:
    batch = {name: tensor.cuda() for name, tensor in next(batches).items()}
    losses_BS = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return losses_BS, partial(masked_loss, batch["loss_mask"])


def configure() -> Any:
    if not torch.cuda.is_available() or any(word.endswith("gloo") for word in sys.argv):
        enable_cpu()
    args = arguments.parse_and_validate_args()
    data = argument_utils.gpt_data_config_from_args(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data)
    config.model.pre_wrap_hooks.append(add_table)
    global_vars.set_run_config(config)
    datasets.is_distributed = True  # type: ignore[attr-defined]
    return config


if __name__ == "__main__":
    pretrain(configure(), datasets, ModelType.encoder_or_decoder, forward_step)
