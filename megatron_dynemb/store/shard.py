"""The rows that one rank owns."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.config import TableSpec
from megatron_dynemb.errors import table_error
from megatron_dynemb.store.changes import ChangeLog
from megatron_dynemb.store.memory import allocate, allocate_for_table
from megatron_dynemb.store.pages import Pages

MAX_ROWS = 2**32 - 1  # the index keeps row numbers in 32 bits
_MAX_LOAD = 0.75
_INDEX_GROWTH = 1.5
_ROWS_PER_QUEUE_ENTRY = 12
_SCALARS = ("keys", "scores", "stamps")


class Shard:
    """Rows 0 to `len(shard) - 1`, and an index from key to row. It sends nothing.

    A row has an entry in each of `planes`: "keys", "weights", and where the table needs them the
    optimizer's "state", the "scores" of eviction and the "stamps" of delta exports.
    """

    def __init__(self, spec: TableSpec, columns: range | None = None) -> None:
        dim = spec.dim if columns is None else len(columns)
        self.name, self._dtype = spec.name, spec.storage.dtype
        self.view = kernels.shard.new_view(dim, self._dtype, spec.row_seed, spec.init._curve())
        self.view.first_column = 0 if columns is None else columns.start
        self.view.zeros_if_missing = spec.missing == "zeros"
        self.planes: dict[str, Pages] = {}
        self.changes: ChangeLog | None = None
        self._queue = allocate((0, 2), torch.int64)
        self._add_plane("keys", 1, torch.int64, 0)
        self._add_plane("weights", dim, self._dtype, 0)
        if spec.eviction is not None:
            self._add_plane("scores", 1, torch.int64, 0)
        self._rebuild_index(8)

    def __len__(self) -> int:
        return self.view.size

    @property
    def keys(self) -> Pages:
        return self.planes["keys"]

    @property
    def weights(self) -> Pages:
        return self.planes["weights"]

    @property
    def nbytes(self) -> int:
        log = self.changes.nbytes if self.changes else 0
        planes = sum(pages.nbytes for pages in self.planes.values())
        return self._buckets.nbytes + self._queue.nbytes + planes + log

    def _add_plane(self, name: str, width: int, dtype: torch.dtype, value: float) -> None:
        """The kernels see the plane only once it is whole, so a failure changes nothing."""
        pages = Pages(width, dtype)
        pages.reserve(len(self))
        for page in pages.views(0, len(self)):
            page.fill_(value)
        pages.show_in(getattr(self.view, name))
        self.planes[name] = pages
        if not width:
            del self.planes[name]

    def reset_state(self, width: int, value: float) -> None:
        """Gives every row, present and future, `width` floats of fresh optimizer state."""
        self._add_plane("state", width, torch.float32, value)
        self.view.initial_state = value

    def track_changes(self) -> ChangeLog:
        """From now on, stamps rows and logs deletions."""
        if self.changes is None:
            self._add_plane("stamps", 1, torch.int32, 1)
            self.changes = ChangeLog(self.view, self.planes["stamps"])
        return self.changes

    def bytes_for(self, rows: int) -> int:
        """About how much memory that many rows take."""
        index = kernels.shard.BUCKET_BYTES / (_MAX_LOAD * kernels.shard.BUCKET_LANES)
        return int(rows * (index + sum(pages.row_bytes for pages in self.planes.values())))

    def reserve(self, new_rows: int) -> None:
        """Makes room for more rows. It may move rows, but a failure loses none."""
        rows = len(self) + new_rows
        if rows > MAX_ROWS:
            raise table_error(self.name, f"a rank holds at most {MAX_ROWS:,} rows; use more ranks")
        try:
            for pages in self.planes.values():
                pages.reserve(rows)
            if rows > self._index_rows:
                self._rebuild_index(max(rows, int(self._index_rows * _INDEX_GROWTH)))
        except (RuntimeError, MemoryError) as error:
            problem = f"no memory to grow from {len(self):,} to {rows:,} rows on this rank"
            raise table_error(self.name, f"{problem}; the table is unchanged ({error})") from error

    def _rebuild_index(self, rows: int) -> None:
        if "scores" in self.planes:
            self._queue = allocate_for_table(
                (max(rows // _ROWS_PER_QUEUE_ENTRY, 64), 2), torch.int64
            )
            queue = self.view.queue
            queue.heap, queue.capacity = self._queue.data_ptr(), len(self._queue)
            queue.size, queue.filled = 0, False
        count = math.ceil(rows / (_MAX_LOAD * kernels.shard.BUCKET_LANES))
        # The old index is freed before the new one is touched: the keys' pages are the source.
        self._buckets = allocate_for_table((count, kernels.shard.BUCKET_BYTES), torch.uint8)
        self.view.index.buckets = self._buckets.data_ptr()
        self.view.index.num_buckets = count
        self._index_rows = rows
        self._buckets.zero_()
        kernels.shard.reindex(self.view)

    def find(self, keys_N: Tensor) -> Tensor:
        """Each key's row number, or -1."""
        return kernels.shard.find(self.view, keys_N.contiguous())

    def read(self, keys_N: Tensor) -> Tensor:
        """The keys' stored or first rows, in float32."""
        words = allocate((len(keys_N), self.view.row_words()), torch.float32)
        count_11 = keys_N.new_tensor([[len(keys_N)]])
        kernels.exchange.serve([self.view], False, count_11, keys_N.contiguous(), words)
        return words.view(self._dtype)[:, : self.weights.width].float().contiguous()

    def reserve_for(self, keys_N: Tensor) -> None:
        self.reserve(int((self.find(keys_N) < 0).sum()))

    def take(self, rows: range | Tensor, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Copies of the rows' entries, by plane."""
        copies = {name: self.planes[name].take(rows) for name in names or self.planes}
        return {name: copy[:, 0] if name in _SCALARS else copy for name, copy in copies.items()}

    def put(self, records: Mapping[str, Tensor], new_score: int = 0) -> None:
        """Stores "keys" with their "weights" and any other planes. A key's first record wins.

        In a plane that is left out, a stored key keeps its entry, and a new one gets fresh state
        and `new_score`.
        """
        keys_N, first_new = records["keys"].contiguous(), len(self)
        values = {
            name: records[name]
            .to(self.planes[name].dtype)
            .reshape(len(keys_N), self.planes[name].width)
            .contiguous()
            for name in {*records, "weights"} - {"keys"}
        }
        self.reserve_for(keys_N)
        rows_N = kernels.shard.insert(self.view, keys_N)
        for name, entries in values.items():
            self.planes[name].put(rows_N, entries)
        if "scores" in values:
            self.set_scores(rows_N, self.planes["scores"].take(rows_N)[:, 0])
        elif "scores" in self.planes:
            new_rows = torch.arange(first_new, len(self), device="cpu")
            self.set_scores(new_rows, torch.full_like(new_rows, new_score))

    def set_scores(self, rows_N: Tensor, scores_N: Tensor) -> None:
        kernels.shard.set_scores(self.view, rows_N.contiguous(), scores_N.contiguous())

    def erase(self, keys_N: Tensor) -> None:
        if self.changes is not None:
            rows_N = self.find(keys_N)
            self.changes.note_erasing(keys_N[rows_N >= 0], rows_N[rows_N >= 0])
        kernels.shard.erase(self.view, keys_N.contiguous())

    def clear(self) -> None:
        """Forgets all rows and all changes, and keeps the memory."""
        self.view.size = 0
        self._buckets.zero_()
        self.view.queue.size, self.view.queue.filled = 0, False
        if self.changes is not None:
            self.view.generation = 0
            self.changes = None
            self._add_plane("stamps", 0, torch.int32, 0)
