"""Reads a log's files once, and collects one column for each role."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.recipes.disk_arrays import Spool
from megatron_dynemb.recipes.logs.cells import text_of
from megatron_dynemb.recipes.logs.columns import EVENT_ROLES, Columns
from megatron_dynemb.recipes.logs.errors import BadValue, LogError, excerpt
from megatron_dynemb.recipes.logs.formats.files import File, errors_with_path
from megatron_dynemb.recipes.logs.formats.typed_file import Cells
from megatron_dynemb.recipes.logs.ids import TextColumn, batch_keys
from megatron_dynemb.recipes.logs.labels import Positives
from megatron_dynemb.recipes.logs.times import TimeColumn, with_dates


class Scan:
    """The constructor reads the files. A file that lacks an optional role adds empty cells."""

    def __init__(self, files: list[File], columns: Columns) -> None:
        self.rows = self.dropped = self.negatives = 0
        self.names = {
            role: _column_name(file, role) for file in reversed(files) for role in file.roles
        }
        self.names.pop("date", None)
        self.text = {r: TextColumn() for r in self.names if r not in ("time", "basket", "label")}
        self.baskets = Spool()
        self.judged = "label" if "label" in self.names else "action" if columns.positive else None
        """The role that says which rows are events."""
        self.positives = self.judged and Positives(self.judged, columns.positive)
        self.times = TimeColumn(columns)
        self._files = files
        for file in files:
            with errors_with_location([file]), errors_with_path(file.path):
                for batch in batches_of(file):
                    positives = self._without_negatives(batch)
                    kept, dropped = without_missing(positives, may_drop=columns.drop_missing)
                    self.dropped += dropped
                    self._add(kept)

    def errors_with_location(self) -> contextlib.AbstractContextManager[None]:
        return errors_with_location(self._files)

    def _without_negatives(self, batch: Cells) -> Cells:
        if not self.judged or not self.positives:
            return batch
        is_positive = self.positives.of(batch[self.judged])
        self.negatives += int((~is_positive).sum())
        return {role: cells.filter(is_positive) for role, cells in batch.items()}

    def _add(self, batch: Cells) -> None:
        rows = len(batch["item"])
        if not rows:
            return
        self.rows += rows
        if "time" in batch:
            self.times.add(batch["time"])
        if "basket" in batch:
            self.baskets.append(batch_keys("basket", batch["basket"]))
        for role, column in self.text.items():
            column.add(batch[role] if role in batch else pa.repeat("", rows))


@contextlib.contextmanager
def errors_with_location(files: list[File]) -> Iterator[None]:
    """Turns a `BadValue` into a `LogError` with the first line that holds the value."""
    try:
        yield
    except BadValue as bad:
        files = [file for file in files if bad.role in file.roles]
        value = excerpt(bad.text) if bad.text else f"the {bad.role.partition(' ')[0]}"
        for file in files:
            if (row := _find_row(file, bad)) is not None:
                where = f"{file.path}, {file.location(row)}"
                break
        else:  # one of several in a cell
            file, where = files[0], str(files[0].path)
        column = _column_name(file, bad.role)
        raise LogError(f"{where}, column {column!r}: {value} {bad.problem}") from None


def without_missing(batch: Cells, *, may_drop: bool) -> tuple[Cells, int]:
    """Drops the rows that lack a user, an item, a time or a basket, and counts them."""
    dropped = 0
    for role in (role for role in (*EVENT_ROLES, "basket") if role in batch):
        cells = batch[role]
        is_text = pa.types.is_string(cells.type)
        missing = pc.equal(cells, "") if is_text else cells.is_null(nan_is_null=True)
        if missing.true_count and not may_drop:
            raise BadValue(role, "", "is missing. Fill it in, or ask to drop missing rows")
        if missing.true_count:
            dropped += missing.true_count
            batch = {name: column.filter(pc.invert(missing)) for name, column in batch.items()}
    return batch, dropped


def batches_of(file: File) -> Iterator[Cells]:
    for batch in file.batches():
        if "date" in batch:
            batch["time"] = with_dates(batch["time"], batch.pop("date"))
        yield batch


def _find_row(file: File, bad: BadValue) -> int | None:
    start = 0
    for batch in batches_of(file):
        if pa.types.is_nested(batch[bad.role].type):
            return None
        row = pc.index(text_of(batch[bad.role]), bad.text).as_py()
        if row >= 0:
            return start + row
        start += len(batch[bad.role])
    return None


def _column_name(file: File, role: str) -> str:
    return file.header[file.roles[role]] or str(file.roles[role] + 1)
