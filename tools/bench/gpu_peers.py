"""Static tables for the GPU workload. They live where their upstream gradients are."""

import torch
from torch import Tensor, nn

from tools.bench.sides import LR, Phases
from tools.bench.workloads import Step, Workload


class Torch:
    """`nn.Embedding` with `sparse=True`, under `SGD` or `SparseAdam`."""

    def __init__(self, workload: Workload, upstream: list[Tensor], rule: str) -> None:
        self._upstream = upstream
        self._modules = [
            nn.Embedding(workload.rows, workload.dim, sparse=True, device=gradient.device)
            for gradient in upstream
        ]
        kind = torch.optim.SparseAdam if rule == "Adam" else torch.optim.SGD
        self._optimizer = kind([module.weight for module in self._modules], lr=LR)

    def prepare(self, step: Step) -> Phases:
        for microbatch in step:
            pairs = zip(self._modules, microbatch, strict=True)
            outputs = [module(feature.rows) for module, feature in pairs]
            yield "forward"
            torch.autograd.backward(outputs, self._upstream)
            yield "backward"
        self._optimizer.step()
        self._optimizer.zero_grad()
        yield "update"


class Fbgemm:
    """FBGEMM's fused table, not pooled. It updates in every backward, so it cannot accumulate."""

    def __init__(self, workload: Workload, upstream: list[Tensor], rule: str) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        self._upstream = torch.cat(upstream)
        device = self._upstream.device
        if device.type == "cuda":
            place = ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA
        else:
            place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        self._module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(workload.rows, workload.dim, *place)] * workload.tables,
            optimizer=ops.OptimType.ADAM if rule == "Adam" else ops.OptimType.EXACT_SGD,
            learning_rate=LR,
            pooling_mode=ops.PoolingMode.NONE,
            stochastic_rounding=False,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
            device=device,
        )
        self._offsets = torch.arange(len(self._upstream) + 1, device=device)

    def prepare(self, step: Step) -> Phases:
        return self._train([torch.cat([each.rows for each in microbatch]) for microbatch in step])

    def _train(self, microbatches: list[Tensor]) -> Phases:
        for rows in microbatches:
            output = self._module(rows, self._offsets)
            yield "forward"
            output.backward(self._upstream)
            yield "backward"
