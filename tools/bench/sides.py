"""The contestants. `prepare` converts the input, untimed, and returns the call that is timed."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

import megatron_dynemb as de
from tools.bench.workloads import Microbatch, Workload, keys_of

LR = 0.01


class Side(Protocol):
    def prepare(self, step: list[Microbatch]) -> Callable[[], None]: ...


class Ours:
    """The public modules and optimizer, with Python and autograd included."""

    def __init__(self, workload: Workload, upstream: list[Tensor], rule: str) -> None:
        self._upstream, self._pooled = upstream, workload.longest_bag is not None
        self.tables = [
            de.Table(f"t{i}", workload.dim, optimizer=getattr(de, rule)())
            for i in range(workload.tables)
        ]
        self._model = de.EmbeddingCollection(
            {
                t.name: de.EmbeddingBag(t, mode="sum") if self._pooled else de.Embedding(t)
                for t in self.tables
            }
        )
        self._optimizer = de.EmbeddingOptimizer(self._model, lr=LR)
        for table in self.tables:
            for keys in keys_of(torch.arange(workload.rows)).split(100_000):
                table.write(keys, table.read(keys))

    def prepare(self, step: list[Microbatch]) -> Callable[[], None]:
        inputs = [
            {
                table.name: de.Jagged(keys_of(rows), offsets) if self._pooled else keys_of(rows)
                for table, (rows, offsets) in zip(self.tables, microbatch, strict=True)
            }
            for microbatch in step
        ]

        def run() -> None:
            for features in inputs:
                torch.autograd.backward(list(self._model(features).values()), self._upstream)
            self._optimizer.step()
            self._optimizer.zero_grad()

        return run


class Torch:
    """`nn.Embedding` or `nn.EmbeddingBag` with `sparse=True`, from the given first rows."""

    def __init__(
        self, workload: Workload, upstream: list[Tensor], rule: str, first_rows: list[Tensor]
    ) -> None:
        self._upstream, self._pooled = upstream, workload.longest_bag is not None
        options: dict[str, Any] = {"freeze": False, "sparse": True}
        if self._pooled:
            options |= {"mode": "sum", "include_last_offset": True}
        kind = nn.EmbeddingBag if self._pooled else nn.Embedding
        self.modules = [kind.from_pretrained(rows, **options) for rows in first_rows]
        weights = [module.weight for module in self.modules]
        optimizer = torch.optim.SparseAdam if rule == "Adam" else torch.optim.Adagrad
        self._optimizer = optimizer(weights, lr=LR)

    def prepare(self, step: list[Microbatch]) -> Callable[[], None]:
        def run() -> None:
            for microbatch in step:
                outputs = [
                    module(rows, offsets) if self._pooled else module(rows)
                    for module, (rows, offsets) in zip(self.modules, microbatch, strict=True)
                ]
                torch.autograd.backward(outputs, self._upstream)
            self._optimizer.step()
            self._optimizer.zero_grad()

        return run


class Fbgemm:
    """FBGEMM's fused static table. It updates in every backward, so it cannot accumulate.

    Single ids go in as bags of one, which is its fast path on a CPU.
    """

    def __init__(self, workload: Workload, upstream: list[Tensor]) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        place = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        self._module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(workload.rows, workload.dim, *place)] * workload.tables,
            optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LR,
            stochastic_rounding=False,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
            device="cpu",
        )
        self._module.init_embedding_weights_uniform(-0.05, 0.05)
        self._upstream = torch.cat(upstream, 1)

    def prepare(self, step: list[Microbatch]) -> Callable[[], None]:
        inputs = []
        for microbatch in step:
            lengths = torch.cat([feature.offsets.diff() for feature in microbatch])
            offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
            inputs.append((torch.cat([feature.rows for feature in microbatch]), offsets))

        def run() -> None:
            for rows, offsets in inputs:
                self._module(rows, offsets).backward(self._upstream)

        return run
