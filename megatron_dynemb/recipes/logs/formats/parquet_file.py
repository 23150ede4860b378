"""Reads a Parquet file in batches."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from megatron_dynemb.files import Location
from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.logs.columns import ColumnRequest
from megatron_dynemb.recipes.logs.formats.typed_file import Cells, TypedFile

_ROWS = 1 << 16


class ParquetFile(TypedFile):
    _unit = "row"

    def __init__(self, path: Location, local: Path, request: ColumnRequest) -> None:
        self.path, self._local = path, local
        schema = pq.read_schema(local)
        stored = schema.names
        # Spark and Hive move a column into the names of folders, as in date=2024-01-31/.
        folders = dict(part.split("=", 1) for part in str(path.parent).split("/") if "=" in part)
        self._constants = {n: unquote(text) for n, text in folders.items() if n not in stored}
        self.header = [*stored, *self._constants]
        self.roles = self._match(request, [f.name for f in schema if pa.types.is_nested(f.type)])

    def _stored_batches(self) -> Iterator[tuple[Cells, Ints]]:
        names = {role: self._name(role) for role in self.roles}
        stored, first = sorted(set(names.values()) - set(self._constants)), 1
        with pq.ParquetFile(self._local, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS, columns=stored, use_threads=False):
                constants = {n: pa.repeat(text, len(batch)) for n, text in self._constants.items()}
                cells = {r: batch[n] if n in stored else constants[n] for r, n in names.items()}
                yield cells, np.arange(first, first + len(batch))
                first += len(batch)
