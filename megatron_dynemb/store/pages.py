"""An array of rows that grows without being copied."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_dynemb.store.memory import allocate

PAGE_BYTES = 32 << 20
_FIRST_ROWS = 64


class Pages:
    """Rows of `width` elements, in pages of a power of two of rows.

    The first page starts small and doubles, so a small table stays small. Only that moves rows.
    """

    def __init__(self, view: Any, width: int, dtype: torch.dtype) -> None:
        self._view, self.width, self._dtype = view, width, dtype
        self._pages: list[Tensor] = []
        self.capacity = 0
        view.row_bytes = width * dtype.itemsize
        view.shift = max(PAGE_BYTES // max(view.row_bytes, 1), 1).bit_length() - 1
        self._page_rows = 1 << view.shift

    @property
    def nbytes(self) -> int:
        return sum(page.nbytes for page in self._pages)

    def reserve(self, rows: int) -> None:
        """Makes room for `rows` rows. If that fails, nothing has changed."""
        if rows <= self.capacity or self.width == 0:
            return
        pages = list(self._pages)
        if self.capacity < self._page_rows:
            wanted = 1 << (max(rows, _FIRST_ROWS) - 1).bit_length()
            pages = [allocate((min(wanted, self._page_rows), self.width), self._dtype)]
            if self._pages:
                pages[0][: self.capacity] = self._pages[0]
        while len(pages) * self._page_rows < rows:
            pages.append(allocate((self._page_rows, self.width), self._dtype))
        self._addresses = torch.tensor([page.data_ptr() for page in pages], device="cpu")
        self._view.pages = self._addresses.data_ptr()
        self._pages, self.capacity = pages, sum(map(len, pages))

    def views(self, begin: int, end: int) -> Iterator[Tensor]:
        """Rows `begin` to `end - 1`, as a view of each page that holds some."""
        while begin < end and self.width:
            page, within = divmod(begin, self._page_rows)
            view = self._pages[page][within : within + end - begin]
            yield view
            begin += len(view)

    def copy(self, begin: int, end: int) -> Tensor:
        views = list(self.views(begin, end))
        return torch.cat(views) if views else allocate((end - begin, self.width), self._dtype)
