"""What the formats with typed cells have in common. A row with a list of items is many events."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.files import Location
from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.logs.cells import is_list, text_of
from megatron_dynemb.recipes.logs.columns import FEATURE, ColumnRequest
from megatron_dynemb.recipes.logs.errors import LogError

Cells = dict[str, pa.Array]


class TypedFile:
    """`header` has the columns' names, and `roles` maps each role to the index of its column."""

    path: Location
    header: list[str]
    roles: dict[str, int]
    _unit: str
    """What a message calls a place in the file."""

    def _stored_batches(self) -> Iterator[tuple[Cells, Ints]]:
        """Yields each role's cells as the file has them, and the number of each row's place."""
        raise NotImplementedError

    def batches(self) -> Iterator[Cells]:
        """Yields the text of each role. Times that are numbers or timestamps keep their type."""
        for cells, _ in self._events():
            yield {role: _read(role, self._name(role), each) for role, each in cells.items()}

    def location(self, row: int) -> str:
        """Returns the place of a row of `batches`, which is counted from 0."""
        for _, places in self._events():
            if row < len(places):
                break
            row -= len(places)
        return f"{self._unit} {places[row]}"

    def _match(self, request: ColumnRequest, lists: Collection[str]) -> dict[str, int]:
        """A column of lists may have the plural of a usual name."""
        try:
            return request.match(self.header)
        except LogError:
            if not lists:
                raise
            return request.match([n.removesuffix("s") if n in lists else n for n in self.header])

    def _name(self, role: str) -> str:
        return self.header[self.roles[role]]

    def _events(self) -> Iterator[tuple[Cells, Ints]]:
        for cells, places in self._stored_batches():
            if "item" not in cells or not is_list(cells["item"]):
                yield cells, places
                continue
            lengths = _lengths(cells["item"])
            for role, each in cells.items():
                if is_list(each) and (uneven := _lengths(each) != lengths).any():
                    raise LogError(
                        f"{self._unit} {places[uneven.argmax()]}: the lists in "
                        f"{self._name(role)!r} and {self._name('item')!r} differ in length"
                    )
            rows = np.repeat(np.arange(len(lengths)), lengths)
            yield (
                {r: c.flatten() if is_list(c) else c.take(rows) for r, c in cells.items()},
                places[rows],
            )


class MemoryFile(TypedFile):
    """A table that a program has passed. Messages call it `name`."""

    _unit = "row"

    def __init__(self, name: str, table: pa.Table, request: ColumnRequest) -> None:
        self.path, self.header, self._table = Path(name), table.column_names, table
        self.roles = request.match(self.header)

    def _stored_batches(self) -> Iterator[tuple[Cells, Ints]]:
        cells = {role: self._table.column(at).combine_chunks() for role, at in self.roles.items()}
        yield cells, np.arange(len(self._table)) + 1


def _lengths(lists: pa.Array) -> Ints:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _read(role: str, name: str, cells: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    kind = cells.type
    if role.startswith(FEATURE):
        return cells
    if role == "time" and any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_timestamp)
    ):
        return cells
    if role == "category" and is_list(cells):
        cells = pc.binary_join(cells.cast(pa.list_(pa.string())), "|")
    elif pa.types.is_nested(kind):
        raise LogError(f"column {name!r} holds {kind}. Write one row for each event")
    elif (
        kind == pa.float32() and role != "action" and (pc.max(pc.abs(cells)).as_py() or 0) >= 2**24
    ):
        raise LogError(f"column {name!r} is float32, which loses digits. Export it as integers")
    elif isinstance(kind, pa.BaseExtensionType):  # such as UUID
        cells = pa.array([cell and str(cell) for cell in cells.to_pylist()], pa.string())
    return text_of(cells)
