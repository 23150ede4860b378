"""Streams the columns of a CSV file or its like, which may be compressed."""

import codecs
import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from megatron_dynemb.recipes.logs.cells import decode, text_of, trimmed
from megatron_dynemb.recipes.logs.columns import Request
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.layout import SPACES, Row, find_layout, is_quoted, rows_of

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
_HEAD_LINES = 100
# Arrow reads some 32 blocks ahead, and a row must fit in a block.
_BLOCK, _LONGEST_LINE = 1 << 21, 1 << 24


class TextFile:
    """`header` names the columns, and `roles` holds the index of each that is read."""

    def __init__(self, path: Path, request: Request, implied: list[str] | None) -> None:
        self.path = path
        with path.open("rb") as file:
            start = file.read(4)
        self._compression = next((c for m, c in _COMPRESSIONS.items() if start.startswith(m)), None)
        with self._open() as stream:
            self._utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        csv.field_size_limit(max(csv.field_size_limit(), 4 * _LONGEST_LINE))
        filled = ((n, line) for n, line in enumerate(self._lines(), start=1) if line.strip())
        head = list(islice(filled, _HEAD_LINES))
        self.header: list[str] = []
        self.roles: dict[str, int] = {}
        if not head:
            return
        if "\0" in head[0][1] or head[0][1].startswith(("{", "[{")):
            raise LogError("this is neither CSV nor Parquet. Unpack it, or save it as one of them")
        self._layout = find_layout(head, request, implied)
        self.header, self.roles = self._layout.header, self._layout.roles

    def batches(self) -> Iterator[dict[str, pa.Array]]:
        """The text of each role, without empty rows and repeats of the header."""
        if not self.roles or next(self._rows(), None) is None:
            return
        quotes_checked = False
        for cells in self._cells():
            # A quote that is left open swallows rows in silence.
            if not quotes_checked and any(map(_has_line_break, cells)):
                self._check_rows(strict=True)
                quotes_checked = True
            batch = {role: text_of(_unquoted(cells[index])) for role, index in self.roles.items()}
            skipped = pc.or_(self._is_empty(batch["item"], cells), self._is_header(batch))
            if pc.any(skipped).as_py():
                batch = {role: text.filter(pc.invert(skipped)) for role, text in batch.items()}
            yield batch

    def place(self, row: int) -> str:
        """Where a row of `batches`, counted from 0, is in the file."""
        rows = (n for n, cells in self._rows() if not self._repeats_header(cells))
        return f"line {next(islice(rows, row, None))}"

    def _open(self) -> pa.NativeFile:
        return pa.input_stream(self.path, compression=self._compression)

    def _lines(self) -> Iterator[str]:
        encoding = "utf-16" if self._utf16 else "latin-1"
        with io.TextIOWrapper(self._open(), encoding) as text:
            for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), start=1):
                if len(line) == _LONGEST_LINE:
                    raise LogError(f"line {number}: it is longer than {_LONGEST_LINE >> 20} MiB")
                line = line if self._utf16 or line.isascii() else decode(line.encode(encoding))
                yield line.removeprefix("\ufeff")

    def _rows(self, *, strict: bool = False) -> Iterator[Row]:
        skipped = self._layout.skipped
        lines = ("\n" if n < skipped else line for n, line in enumerate(self._lines()))
        return rows_of(lines, self._layout.separator, strict=strict)

    def _check_rows(self, *, strict: bool) -> None:
        for number, cells in self._rows(strict=strict):
            if len(cells) != len(self.header):
                raise LogError(
                    f"line {number}: expected {len(self.header)} cells, found {len(cells)}. "
                    "Complete or remove it, or quote the cells that hold a separator"
                )

    def _cells(self) -> Iterator[list[pa.Array]]:
        """Arrow stops at a line of spaces or a long row, and goes on once they prove harmless."""
        done = 0
        attempts = ((_BLOCK, False), (_BLOCK, True), (_LONGEST_LINE, True))
        for attempt, (block, skip_uneven) in enumerate(attempts):
            try:
                seen = 0
                for cells in self._parse(block, skip_uneven=skip_uneven):
                    seen += len(cells[0])
                    if seen > done:
                        yield [column[len(column) - (seen - done) :] for column in cells]
                        done = seen
                return
            except pa.ArrowInvalid:
                if attempt == 0:
                    self._check_rows(strict=False)
                elif block == _LONGEST_LINE:
                    self._check_rows(strict=True)
                    raise

    def _parse(self, block: int, *, skip_uneven: bool) -> Iterator[list[pa.Array]]:
        separator = self._layout.separator
        quoted = is_quoted(separator)
        names = [str(index) for index in range(len(self.header) if quoted else 1)]
        # Arrow closes the stream itself, after the thread that reads ahead is done with it.
        for batch in pyarrow.csv.open_csv(
            self._open(),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=block,
                skip_rows=self._layout.skipped,
                column_names=names,
                encoding="utf-16" if self._utf16 else "utf8",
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
        """Arrow's own separator is one character."""
        lines = lines.filter(pc.not_equal(pc.utf8_trim(lines, self._layout.separator), ""))
        if self._layout.separator == SPACES:
            cells = pc.utf8_split_whitespace(lines)
        else:
            cells = pc.split_pattern(lines, self._layout.separator)
        if pc.any(pc.not_equal(cells.value_lengths(), len(self.header))).as_py():
            raise pa.ArrowInvalid("rows of uneven width")
        return [pc.list_element(cells, index) for index in range(len(self.header))]

    def _is_empty(self, items: pa.Array, cells: list[pa.Array]) -> pa.BooleanArray:
        empty = pc.equal(items, "")
        if empty.true_count:
            for column in cells:
                empty = pc.and_(empty, pc.equal(trimmed(column), ""))
        return empty

    def _is_header(self, batch: dict[str, pa.Array]) -> pa.BooleanArray:
        """Files that were joined with `cat` repeat their header."""
        role = "time" if "time" in self.roles else "item"
        name = self.header[self.roles[role]]
        return pc.and_(pc.equal(batch[role], name), name != "")

    def _repeats_header(self, cells: list[str]) -> bool:
        index = self.roles.get("time", self.roles["item"])
        return cells[index : index + 1] == [self.header[index]] != [""]


def _unquoted(cells: pa.Array) -> pa.Array:
    """CSV's quotes count only right after the separator, but people type a space first."""
    if not pc.starts_with(cells, ' "').true_count:
        return cells
    return pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")


def _has_line_break(cells: pa.Array) -> bool:
    data = np.frombuffer(cells.buffers()[2] or b"", dtype=np.uint8)
    return bool((data == ord("\n")).any() or (data == ord("\r")).any())
