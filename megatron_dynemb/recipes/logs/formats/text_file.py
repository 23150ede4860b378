"""Reads a CSV file, or a file with another separator, in batches.

Arrow decompresses and parses the file. Python's `csv` does only what Arrow cannot: it notices an
open quote, and numbers lines for errors.
"""

import csv
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from megatron_dynemb.files import Location
from megatron_dynemb.recipes.logs.cells import text_of, trimmed
from megatron_dynemb.recipes.logs.columns import ColumnRequest
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.formats.lines import LONGEST_LINE, Lines
from megatron_dynemb.recipes.logs.formats.text_layout import (
    SPACES,
    Row,
    find_layout,
    has_csv_quoting,
    parse_rows,
)

_BLOCK = 1 << 21  # Arrow reads some 32 blocks ahead, and a row must fit in a block.


class TextFile:
    """`header` has the columns' names, and `roles` maps each role to the index of its column.

    `implied` is the header of a well-known file that has none, such as MovieLens's u.data.
    """

    def __init__(
        self, path: Location, lines: Lines, request: ColumnRequest, implied: list[str] | None
    ) -> None:
        self.path, self._lines = path, lines
        csv.field_size_limit(max(csv.field_size_limit(), 4 * LONGEST_LINE))
        self.header: list[str] = []
        self.roles: dict[str, int] = {}
        if lines.head:
            self._layout = find_layout(lines.head, request, implied)
            self.header, self.roles = self._layout.header, self._layout.roles

    def batches(self) -> Iterator[dict[str, pa.Array]]:
        """Yields the text of each role, without empty rows and repeats of the header."""
        if not self.roles or next(self._python_rows(), None) is None:
            return
        role, name = self._header_marker()
        quotes_checked = False
        for cells in self._parse_with_retries():
            # After an open quote, Arrow takes the following rows for one cell and says nothing.
            if not quotes_checked and any(map(_has_line_break, cells)):
                self._check_rows(strict=True)
                quotes_checked = True
            batch = {r: text_of(_unquoted(cells[index])) for r, index in self.roles.items()}
            is_header = pc.and_(pc.equal(batch[role], name), name != "")
            skipped = pc.or_(_is_empty_row(batch[role], cells), is_header)
            if pc.any(skipped).as_py():
                batch = {r: text.filter(pc.invert(skipped)) for r, text in batch.items()}
            yield batch

    def location(self, row: int) -> str:
        """Returns the line of a row of `batches`, which is counted from 0."""
        role, name = self._header_marker()
        index = self.roles[role]
        rows = (n for n, cells in self._python_rows() if not name or cells[index:][:1] != [name])
        return f"line {next(islice(rows, row, None))}"

    def _header_marker(self) -> tuple[str, str]:
        """Returns the role and the text that mark a repeat of the header, as `cat` leaves it."""
        role = next(each for each in ("time", "item", *self.roles) if each in self.roles)
        return role, self.header[self.roles[role]]

    def _python_rows(self, *, strict: bool = False) -> Iterator[Row]:
        skipped = self._layout.skipped
        lines = ("\n" if n < skipped else line for n, line in enumerate(self._lines))
        return parse_rows(lines, self._layout.separator, strict=strict)

    def _check_rows(self, *, strict: bool) -> None:
        for number, cells in self._python_rows(strict=strict):
            if len(cells) != len(self.header):
                raise LogError(
                    f"line {number}: expected {len(self.header)} cells, found {len(cells)}. "
                    "Complete or remove it, or quote the cells that hold a separator"
                )

    def _parse_with_retries(self) -> Iterator[list[pa.Array]]:
        """Yields every column of each batch.

        Arrow fails on a line of spaces, or a row longer than a block, as it does on a malformed
        row. If Python finds no malformed row, Arrow starts over with more lenient options, and the
        rows that were already yielded are skipped.
        """
        done = 0
        attempts = ((_BLOCK, False), (_BLOCK, True), (LONGEST_LINE, True))
        for attempt, (block, skip_uneven) in enumerate(attempts):
            try:
                seen = 0
                for cells in self._parse_with_arrow(block, skip_uneven=skip_uneven):
                    seen += len(cells[0])
                    if seen > done:
                        yield [column[len(column) - (seen - done) :] for column in cells]
                        done = seen
                return
            except pa.ArrowInvalid:
                if attempt == 0:
                    self._check_rows(strict=False)
                elif block == LONGEST_LINE:
                    self._check_rows(strict=True)
                    raise

    def _parse_with_arrow(self, block: int, *, skip_uneven: bool) -> Iterator[list[pa.Array]]:
        separator = self._layout.separator
        quoted = has_csv_quoting(separator)
        names = [str(index) for index in range(len(self.header) if quoted else 1)]
        # Arrow closes the stream itself, after the thread that reads ahead is done with it.
        for batch in pyarrow.csv.open_csv(
            self._lines.stream(),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=block,
                skip_rows=self._layout.skipped,
                column_names=names,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator if quoted else "\x1f",
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                invalid_row_handler=(lambda _: "skip") if skip_uneven and quoted else None,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.binary())),
        ):
            yield batch.columns if quoted else self._split(trimmed(batch.column(0)))

    def _split(self, lines: pa.Array) -> list[pa.Array]:
        """Splits lines at `::` or at spaces, since Arrow's CSV delimiter is a single character."""
        lines = lines.filter(pc.not_equal(pc.utf8_trim(lines, self._layout.separator), ""))
        if self._layout.separator == SPACES:
            cells = pc.utf8_split_whitespace(lines)
        else:
            cells = pc.split_pattern(lines, self._layout.separator)
        if pc.any(pc.not_equal(cells.value_lengths(), len(self.header))).as_py():
            raise pa.ArrowInvalid("rows of uneven width")
        return [pc.list_element(cells, index) for index in range(len(self.header))]


def _is_empty_row(some: pa.Array, cells: list[pa.Array]) -> pa.BooleanArray:
    empty = pc.equal(some, "")
    if empty.true_count:
        for column in cells:
            empty = pc.and_(empty, pc.equal(trimmed(column), ""))
    return empty


def _unquoted(cells: pa.Array) -> pa.Array:
    """Removes quotes that follow a space. Arrow sees them only right after a separator."""
    if not pc.starts_with(cells, ' "').true_count:
        return cells
    return pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")


def _has_line_break(cells: pa.Array) -> bool:
    data = np.frombuffer(cells.buffers()[2] or b"", dtype=np.uint8)
    return bool((data == ord("\n")).any() or (data == ord("\r")).any())
