"""FBGEMM for the GPU workloads. Its tables are where the upstream gradients are."""

import torch
from torch import Tensor, nn

from tools.bench.sides import LR, Phases, train
from tools.bench.workloads import Microbatch, Step, Workload


class Fbgemm:
    """FBGEMM's fused table. It updates in every backward, so it cannot accumulate."""

    def __init__(self, workload: Workload, upstream: list[Tensor], rule: str) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        pooled = workload.longest_bag is not None
        self._upstream = torch.cat(upstream, dim=int(pooled))
        device = self._upstream.device
        if device.type == "cuda":
            place = ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA
        else:
            place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        self._module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(workload.rows, workload.dim, *place)] * workload.tables,
            optimizer=ops.OptimType.ADAM if rule == "Adam" else ops.OptimType.EXACT_SGD,
            learning_rate=LR,
            pooling_mode=ops.PoolingMode.SUM if pooled else ops.PoolingMode.NONE,
            stochastic_rounding=False,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
            device=device,
        )

    def prepare(self, step: Step) -> Phases:
        inputs = [_joined(microbatch) for microbatch in step]
        return train(lambda joined: [self._module(*joined)], inputs, [self._upstream])


def _joined(microbatch: Microbatch) -> tuple[Tensor, Tensor]:
    """All tables' ids and offsets, end to end."""
    lengths = torch.cat([feature.offsets.diff() for feature in microbatch])
    offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
    return torch.cat([feature.rows for feature in microbatch]), offsets
