"""The rows that one rank owns."""

import math

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.config import TableSpec
from megatron_dynemb.errors import table_error
from megatron_dynemb.store.memory import allocate
from megatron_dynemb.store.pages import Pages

MAX_ROWS = 2**32 - 1  # the index keeps row numbers in 32 bits
_MAX_LOAD = 0.75
_INDEX_GROWTH = 1.5


class Shard:
    """Keys, weights and optimizer state, in rows 0 to `len(shard) - 1`. It sends nothing."""

    def __init__(self, spec: TableSpec) -> None:
        self.name = spec.name
        self.view = kernels.shard.new_view(spec.dim, spec.row_seed, spec.init._curve())
        self.keys = Pages(self.view.keys, 1, torch.int64)
        self.weights = Pages(self.view.weights, spec.dim, torch.float32)
        self.state = Pages(self.view.state, 0, torch.float32)
        self._rebuild_index(8)

    def __len__(self) -> int:
        return self.view.size

    @property
    def nbytes(self) -> int:
        return self._buckets.nbytes + self.keys.nbytes + self.weights.nbytes + self.state.nbytes

    def reset_state(self, width: int, value: float) -> None:
        """Gives every row, present and future, `width` floats of fresh optimizer state."""
        self.state = Pages(self.view.state, width, torch.float32)
        self.view.initial_state = value
        self.state.reserve(len(self))
        for page in self.state.views(0, len(self)):
            page.fill_(value)

    def reserve(self, new_rows: int) -> None:
        """Makes room for more rows. It may move rows, but a failure loses none."""
        rows = len(self) + new_rows
        if rows > MAX_ROWS:
            raise table_error(self.name, f"a rank holds at most {MAX_ROWS:,} rows; use more ranks")
        try:
            for pages in (self.keys, self.weights, self.state):
                pages.reserve(rows)
            if rows > self._index_rows:
                self._rebuild_index(max(rows, int(self._index_rows * _INDEX_GROWTH)))
        except (RuntimeError, MemoryError) as error:
            problem = f"no memory to grow from {len(self):,} to {rows:,} rows on this rank"
            raise table_error(self.name, f"{problem}; the table is unchanged ({error})") from error

    def _rebuild_index(self, rows: int) -> None:
        count = math.ceil(rows / (_MAX_LOAD * kernels.shard.BUCKET_LANES))
        # The old index is freed before the new one is touched: the keys' pages are the source.
        self._buckets = allocate((count, kernels.shard.BUCKET_BYTES), torch.uint8)
        self.view.index.buckets = self._buckets.data_ptr()
        self.view.index.num_buckets = count
        self._index_rows = rows
        self._buckets.zero_()
        kernels.shard.reindex(self.view)

    def contains(self, keys_N: Tensor) -> Tensor:
        return kernels.shard.find(self.view, keys_N) >= 0

    def reserve_for(self, keys_N: Tensor) -> None:
        self.reserve(len(keys_N) - int(self.contains(keys_N).sum()))

    def write(self, keys_N: Tensor, rows_ND: Tensor) -> None:
        """Stores rows, after `reserve_for`. Of several rows for one key, the first wins."""
        kernels.shard.write(self.view, keys_N, rows_ND)

    def erase(self, keys_N: Tensor) -> None:
        kernels.shard.erase(self.view, keys_N)
