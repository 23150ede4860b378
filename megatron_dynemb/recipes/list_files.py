"""Writes lists of recommendations as Parquet, CSV or JSON lines, a batch at a time."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from megatron_dynemb.files import Location, replacing
from megatron_dynemb.recipes.run.settings import RecipeError

_LISTS = pa.schema(
    {"user": pa.string(), "rank": pa.int32(), "item": pa.string(), "score": pa.float32()}
)
Writer = Callable[[Iterable[pa.Table], pa.Schema, Path], None]


def writer_for(path: Location) -> Writer:
    """The file's ending decides its format."""
    ending = PurePosixPath(path.name).suffix.lower()
    if ending not in _WRITERS:
        raise RecipeError(f"{str(path)!r} must end in one of {', '.join(_WRITERS)}")
    return _WRITERS[ending]


def write_lists(
    batches: Iterable[Mapping[str, Sequence[Any]]], path: Location, *, with_source: bool
) -> Counter[str]:
    """Writes each user's `Recommendation`s, and returns how many lists each source has given."""
    schema = _LISTS.append(pa.field("source", pa.string())) if with_source else _LISTS
    sources: Counter[str] = Counter()

    def table_of(lists: Mapping[str, Sequence[Any]]) -> pa.Table:
        sources.update(best[0].source if best else "model" for best in lists.values())
        rows = [
            {"user": user, "rank": rank, **vars(each)}
            for user, best in lists.items()
            for rank, each in enumerate(best, start=1)
        ]
        return pa.Table.from_pylist(rows, schema)

    write_tables(map(table_of, batches), schema, path)
    return sources


def write_tables(batches: Iterable[pa.Table], schema: pa.Schema, path: Location) -> None:
    """The file appears whole or not at all."""
    try:
        with replacing(path) as draft:
            writer_for(path)(batches, schema, draft)
    except OSError as error:
        raise RecipeError(f"cannot write {str(path)!r}: {error.strerror or error}") from None


def _write_parquet(batches: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for batch in batches:
            writer.write_table(batch)


def _write_csv(batches: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    changed = False
    names = _as_text(pa.chunked_array([schema.names])).to_pylist()
    schema = pa.schema(field.with_name(name) for field, name in zip(schema, names, strict=True))
    with path.open("wb") as file, pyarrow.csv.CSVWriter(file, schema) as writer:
        for batch in batches:
            safe = [_as_text(c) if c.type == pa.string() else c for c in batch.columns]
            changed |= not all(map(pa.ChunkedArray.equals, safe, batch.columns))
            writer.write_table(pa.table(safe, schema=schema))
    if changed:
        problem = "Ids that a spreadsheet would run as formulas have got an apostrophe"
        print(f"{problem}. Write .parquet or .jsonl to keep them as they are.", file=sys.stderr)


def _as_text(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    """Puts an apostrophe before an id that a spreadsheet would run as a formula."""
    marked = pc.replace_substring_regex(ids, r"^([=+\-@\t\r])", r"'\1")
    return pc.if_else(pc.match_substring_regex(ids, r"^-[0-9.]+$"), ids, marked)


def _write_json_lines(batches: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for batch in batches:
            file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())


_WRITERS: dict[str, Writer] = {
    ".parquet": _write_parquet,
    ".csv": _write_csv,
    ".jsonl": _write_json_lines,
}
