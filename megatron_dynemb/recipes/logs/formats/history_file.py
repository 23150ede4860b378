"""Reads a file that has a user, and then that user's items in order, on each line."""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa

from megatron_dynemb.files import Location
from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.logs.columns import EVENT_ROLES, ColumnRequest, is_usual_name
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.formats.lines import Lines
from megatron_dynemb.recipes.logs.formats.typed_file import Cells, TypedFile

_ROWS = 1 << 12
_ID = re.compile(r"""[^\s,;|\[\]"']+""")


def has_histories(lines: Lines) -> bool:
    """Says whether no table could look like this: numbers, a new user a line, and many lengths."""
    rows = [ids for _, line in lines.head if (ids := _ID.findall(line))]
    return (
        all(each.isdecimal() for row in rows for each in row)
        and len({row[0] for row in rows}) == len(rows)
        and len({len(row) for row in rows}) >= 3
    )


class HistoryFile(TypedFile):
    _unit = "line"

    def __init__(self, path: Location, lines: Lines, request: ColumnRequest) -> None:
        self.path, self._lines = path, lines
        self.header, self.roles = ["the first id", "the other ids"], {"user": 0, "item": 1}
        given = {role for role, column in request.wanted.items() if column}
        for role in sorted(given | ({*request.required} - {*EVENT_ROLES})):
            raise LogError(
                f"a file with a history on each line has no columns, so no {role} column"
            )
        headers = (n for n, line in lines.head if is_usual_name("user", "".join(_ids(line)[:1])))
        self._skipped = next(headers, 0)

    def _stored_batches(self) -> Iterator[tuple[Cells, Ints]]:
        rows = ((n, line) for n, line in self._lines.filled() if n > self._skipped and _ids(line))
        while some := [*islice(rows, _ROWS)]:
            ids = [_checked_ids(*row) for row in some]
            cells = {
                "user": pa.array([each[0] for each in ids], pa.string()),
                "item": pa.array([each[1:] for each in ids], pa.list_(pa.string())),
            }
            yield cells, np.array([number for number, _ in some])


def _ids(line: str) -> list[str]:
    return _ID.findall(line)


def _checked_ids(number: int, line: str) -> list[str]:
    between_items = {gap.strip() == "" for gap in _ID.split(line)[2:-1]}
    if len(between_items) > 1:
        problem = "it has both spaces and other separators between items"
        raise LogError(f"line {number}: {problem}. If ids have spaces, write a row for each event")
    return _ids(line)
