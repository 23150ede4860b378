"""An array of rows that grows without being copied."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.store.memory import allocate, allocate_for_table

PAGE_BYTES = 32 << 20
_FIRST_ROWS = 64


class Pages:
    """Rows of `width` elements, in pages of a power of two of rows.

    The first page starts small and doubles, so a small table stays small. Only that moves rows.
    """

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        self.width, self.dtype, self.row_bytes = width, dtype, width * dtype.itemsize
        self.capacity = 0
        self.pages: list[Tensor] = []
        self._addresses = allocate(0, torch.int64)
        self._shift = max(PAGE_BYTES // max(self.row_bytes, 1), 1).bit_length() - 1
        self._page_rows = 1 << self._shift
        self._view: Any = None

    def show_in(self, view: Any) -> None:
        """Keeps the kernels' view of these pages up to date from now on."""
        self._view = view
        view.pages, view.shift, view.row_bytes = (
            self._addresses.data_ptr(),
            self._shift,
            self.row_bytes,
        )

    @property
    def nbytes(self) -> int:
        return self.capacity * self.row_bytes

    def reserve(self, rows: int) -> None:
        """Makes room for `rows` rows. If that fails, nothing has changed."""
        if rows <= self.capacity or self.width == 0:
            return
        pages = list(self.pages)
        if self.capacity < self._page_rows:
            wanted = 1 << (max(rows, _FIRST_ROWS) - 1).bit_length()
            pages = [allocate_for_table((min(wanted, self._page_rows), self.width), self.dtype)]
            if self.pages:
                pages[0][: self.capacity] = self.pages[0]
        while len(pages) * self._page_rows < rows:
            pages.append(allocate_for_table((self._page_rows, self.width), self.dtype))
        self._addresses = torch.tensor([page.data_ptr() for page in pages], device="cpu")
        self.pages, self.capacity = pages, sum(map(len, pages))
        if self._view is not None:
            self.show_in(self._view)

    def views(self, begin: int, end: int) -> Iterator[Tensor]:
        """Rows `begin` to `end - 1`, as a view of each page that holds some."""
        while begin < end and self.width:
            page, within = divmod(begin, self._page_rows)
            view = self.pages[page][within : within + end - begin]
            yield view
            begin += len(view)

    def take(self, rows: range | Tensor) -> Tensor:
        """A copy of rows that are in use."""
        out = allocate((len(rows), self.width), self.dtype)
        if isinstance(rows, Tensor):
            kernels.shard.gather(self._view, rows.contiguous(), out)
        elif rows:
            torch.cat(list(self.views(rows.start, rows.stop)), out=out)
        return out

    def put(self, rows_N: Tensor, values: Tensor) -> None:
        kernels.shard.scatter(self._view, rows_N, values)
