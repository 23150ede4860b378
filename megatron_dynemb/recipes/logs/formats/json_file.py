"""Reads JSON lines: an object on each line.

Numbers stay text. Arrow's reader would round long ids, and refuse a column that has both 7 and "a".
"""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from megatron_dynemb.files import Location
from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.logs.columns import FEATURE, ColumnRequest
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.formats.lines import Lines
from megatron_dynemb.recipes.logs.formats.typed_file import Cells, TypedFile

_ROWS = 1 << 14
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


class JsonFile(TypedFile):
    """Its columns are the keys of its first lines. A key that a line lacks is an empty cell."""

    _unit = "line"

    def __init__(self, path: Location, lines: Lines, request: ColumnRequest) -> None:
        self.path, self._lines = path, lines
        cells = [cell for line in lines.head for cell in _parse(*line).items()]
        self.header = [*dict(cells)]
        self.roles = self._match(request, {key for key, value in cells if isinstance(value, list)})

    def _stored_batches(self) -> Iterator[tuple[Cells, Ints]]:
        lines = self._lines.filled()
        while some := [*islice(lines, _ROWS)]:
            rows, numbers = [_parse(*line) for line in some], [number for number, _ in some]
            cells = {role: _column(role, self._name(role), rows, numbers) for role in self.roles}
            yield cells, np.array(numbers)


def _parse(number: int, line: str) -> dict[str, Any]:
    try:
        row = _DECODER.decode(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise LogError(f"line {number}: expected one whole JSON object on each line")
    return row


def _column(role: str, name: str, rows: list[dict[str, Any]], numbers: list[int]) -> pa.Array:
    def text(value: Any, number: int) -> str | None:
        if isinstance(value, list | dict) and role.startswith(FEATURE):
            return json.dumps(value)
        if isinstance(value, list | dict):
            raise LogError(f"line {number}, column {name!r}: expected a value, or a list of values")
        return json.dumps(value) if isinstance(value, bool) else value

    cells = [(row.get(name), number) for row, number in zip(rows, numbers, strict=True)]
    if not any(isinstance(value, list) for value, _ in cells):
        return pa.array([text(*cell) for cell in cells], pa.string())
    lists = ((v if isinstance(v, list) else [v] * (v is not None), n) for v, n in cells)
    return pa.array([[text(v, n) for v in each] for each, n in lists], pa.list_(pa.string()))
