"""One feature's part of a lookup, and the errors that name it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.parallel.sharded_table import ShardedTable


@dataclass(slots=True, eq=False)
class Query:
    """One feature's input. Tensors are contiguous, on the table's device, and int64 or float32."""

    table: ShardedTable
    ids: Tensor
    pooling: str = "none"
    offsets: Tensor | None = None
    num_bags: int = 0
    weights: Tensor | None = None
    padding: int | None = None
    counted: bool = True
    scores: Tensor | None = None
    trains: bool = False
    evaluating: bool = False  # of a table whose missing keys then read as zeros
    split_over_tp: bool = False
    feature: str | None = None

    @property
    def needs_rows(self) -> bool:
        """Whether backward will read the rows, for the gradient of the weights."""
        return self.weights is not None and self.weights.requires_grad and torch.is_grad_enabled()

    @property
    def adds_gradient(self) -> bool:
        """Unless the input is split, all tensor-parallel ranks get one gradient, to count once."""
        bound = self.table.bound
        return self.trains and (bound is None or bound.site.tp_rank == 0 or self.split_over_tp)


def input_error(table: ShardedTable, feature: str | None, problem: str) -> TableError:
    return table_error(table.name, problem if feature is None else f"in {feature!r}, {problem}")


def offset_error(query: Query, at: int) -> TableError:
    assert query.offsets is not None
    offset, num_ids = int(query.offsets[at]), query.ids.numel()
    if at == 0:
        problem = f"offsets must start at 0, not {offset}"
    elif offset > num_ids:
        problem = f"offsets[{at}] is {offset}, past the end of the {num_ids} ids"
    else:
        before = int(query.offsets[at - 1])
        problem = f"offsets must not decrease, but offsets[{at}] is {offset}, after {before}"
    return input_error(query.table, query.feature, problem)
