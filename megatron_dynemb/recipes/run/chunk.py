"""A recipe's plain module, as the model chunk that Megatron's schedules and checkpoints expect."""

from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from megatron_dynemb.comm import job


class Chunk(MegatronModule):
    model_type = ModelType.encoder_or_decoder
    # A table with one name is tied between stages already, and no dense weight is.
    share_embeddings_and_output_weights = False

    def __init__(self, config: TransformerConfig, model: nn.Module, *, first: bool) -> None:
        super().__init__(config)
        self.model, self.pre_process = model, first
        self._received: Tensor | None = None

    def set_input_tensor(self, tensors: list[Tensor | None]) -> None:
        (self._received,) = tensors

    def forward(self, microbatch: Any) -> Tensor:
        return self.model(microbatch, self._received)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Megatron's own would take a parallel layer below a plain module for a replicated one."""
        weights = dict(self.named_parameters()) | dict(self.named_buffers())
        axes = {name: axis for name, each in weights.items() if (axis := _axis(each)) is not None}
        return make_sharded_tensors_for_checkpoint(weights, prefix, axes, sharded_offsets)

    def whole_weights(self, *, speaks: bool) -> dict[str, Tensor]:
        """The dense weights as one process would hold them. Collective over all ranks.

        `speaks` is true on the ranks of one data-parallel replica.
        """
        weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        own = {name: (w.detach().cpu().clone(), _axis(w)) for name, w in weights.items() if speaks}
        shares = job.gather("gathering the dense weights", lambda: own)
        whole = {}
        for name, (first, axis) in {k: v for share in shares for k, v in share.items()}.items():
            parts = [share[name][0] for share in shares if name in share]
            whole[name] = first if axis is None else torch.cat(parts, dim=axis)
        return whole


def _axis(weight: Any) -> int | None:
    """The dimension that tensor parallelism cuts."""
    return weight.partition_dim if getattr(weight, "tensor_model_parallel", False) else None
