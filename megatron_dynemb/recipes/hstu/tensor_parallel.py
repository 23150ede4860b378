"""Splits an HSTU block's heads over tensor-parallel ranks, with Megatron's parallel layers.

Shapes: T tokens, W this rank's part of the width.
"""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from megatron_dynemb.recipes.hstu.encoder import EPSILON, NoTensorParallel, dropout_mask


class TensorParallel(NoTensorParallel):
    """Each rank draws full weights and dropout masks, then shards them, as if on one rank."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._group = parallel_state.get_tensor_model_parallel_group()

    def column_parallel(self, layer: nn.Linear) -> nn.Module:
        return _ColumnParallel(layer.in_features, layer.out_features, **self._options(layer))

    def row_parallel(self, layer: nn.Linear) -> nn.Module:
        options = self._options(layer) | {"input_is_parallel": True}
        cut = _RowParallel(layer.in_features, layer.out_features, **options)
        cut.bias.data.copy_(layer.bias)
        return cut

    def replicated(self, weights: Tensor) -> Tensor:
        """Marks weights that all heads use. Backward all-reduces over the tensor-parallel group."""
        return tensor_parallel.copy_to_tensor_model_parallel_region(weights, self._group)

    def normalize(self, x_TW: Tensor) -> Tensor:
        """A layer norm over the whole width. Collective over the tensor-parallel group."""
        centred_TW = x_TW.float() - self._mean(x_TW.float())
        return (centred_TW * (self._mean(centred_TW.square()) + EPSILON).rsqrt()).to(x_TW.dtype)

    def dropout(self, x_TW: Tensor, share: float) -> Tensor:
        if not share:
            return x_TW
        masks = dropout_mask(x_TW, x_TW.shape[1] * self._group.size(), share)
        return x_TW * masks.chunk(self._group.size(), dim=1)[self._group.rank()]

    def _mean(self, x_TW: Tensor) -> Tensor:
        part_T1 = x_TW.mean(1, keepdim=True) / self._group.size()
        return self.replicated(
            tensor_parallel.reduce_from_tensor_model_parallel_region(part_T1, self._group)
        )

    def _options(self, layer: nn.Linear) -> dict[str, Any]:
        return {
            "config": self._config,
            "init_method": torch.no_grad()(lambda whole: whole.copy_(layer.weight)),
            "bias": layer.bias is not None,
            "skip_bias_add": False,
            "tp_group": self._group,
        }


class _ColumnParallel(tensor_parallel.ColumnParallelLinear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


class _RowParallel(tensor_parallel.RowParallelLinear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]
