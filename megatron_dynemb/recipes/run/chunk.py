"""Wraps a recipe's `nn.Module` as a model chunk for Megatron's schedules and checkpoints."""

from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from megatron_dynemb.comm import job
from megatron_dynemb.nn import PrefetchHandle


class Chunk(MegatronModule):
    model_type = ModelType.encoder_or_decoder
    # Tables of the same name are already tied across stages, and no dense weight needs tying.
    share_embeddings_and_output_weights = False

    def __init__(self, config: TransformerConfig, model: nn.Module, *, first: bool) -> None:
        super().__init__(config)
        self.model, self.pre_process = model, first
        self._received: Tensor | None = None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self._received,) = tensors

    def forward(self, microbatch: Any, *prefetched: PrefetchHandle) -> Tensor:
        return self.model(microbatch, self._received, *prefetched)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Shards each weight along its tensor-parallel dimension.

        Megatron's default would treat a parallel layer inside a plain module as replicated.
        """
        weights = dict(self.named_parameters()) | dict(self.named_buffers())
        axes = {
            name: axis
            for name, each in weights.items()
            if (axis := _partition_dim(each)) is not None
        }
        return make_sharded_tensors_for_checkpoint(weights, prefix, axes, sharded_offsets)

    def gather_dense_weights(self, *, contributes: bool) -> dict[str, Tensor]:
        """Returns the unsharded dense weights of all stages. Collective over all ranks.

        `contributes` must be true on the ranks of exactly one data-parallel replica.
        """
        weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        own = {
            name: (w.detach().cpu().clone(), _partition_dim(w))
            for name, w in weights.items()
            if contributes
        }
        shares = job.gather("gathering the dense weights", lambda: own)
        whole = {}
        for name, (first, axis) in {k: v for share in shares for k, v in share.items()}.items():
            parts = [share[name][0] for share in shares if name in share]
            whole[name] = first if axis is None else torch.cat(parts, dim=axis)
        return whole


def _partition_dim(weight: Any) -> int | None:
    """Returns the dimension that tensor parallelism splits, or None for a replicated weight."""
    return weight.partition_dim if getattr(weight, "tensor_model_parallel", False) else None
