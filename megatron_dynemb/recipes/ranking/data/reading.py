"""Streams the files of a table of examples. An id is hashed to its key, with no vocabulary."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.ops.hashing import hash_keys
from megatron_dynemb.recipes.arrays import Ints, offsets_of
from megatron_dynemb.recipes.disk_arrays import Spool, numbered
from megatron_dynemb.recipes.logs.cells import text_of
from megatron_dynemb.recipes.logs.columns import (
    EVENT_ROLES,
    FEATURE,
    ColumnRequest,
    Columns,
    listed,
)
from megatron_dynemb.recipes.logs.dates import SECOND
from megatron_dynemb.recipes.logs.errors import BadValue, LogError
from megatron_dynemb.recipes.logs.formats.files import File, errors_with_path
from megatron_dynemb.recipes.logs.formats.typed_file import Cells
from megatron_dynemb.recipes.logs.ids import normalize_action
from megatron_dynemb.recipes.logs.labels import Positives
from megatron_dynemb.recipes.logs.scanning import batches_of, errors_with_location, without_missing
from megatron_dynemb.recipes.logs.times import TimeColumn
from megatron_dynemb.recipes.ranking.config import RankConfig
from megatron_dynemb.recipes.ranking.data import schema as schemas
from megatron_dynemb.recipes.ranking.data.cells import id_keys, list_keys, numbers_of
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.schema import MOST_LABELS, Schema, names_of, position_of

_MOST_DEVIATIONS = 10


@dataclass(frozen=True)
class TableRequest(ColumnRequest):
    """Gives a file's columns their roles through a function of its header."""

    find: Callable[[Sequence[str]], dict[str, int]] = lambda header: {}

    def match(self, header: Sequence[str]) -> dict[str, int]:
        return self.find(header)


def _request(
    find: Callable[[Sequence[str]], dict[str, int]],
    *,
    by_position: bool,
    has_header: bool | None = None,
) -> TableRequest:
    return TableRequest(
        {"label": 1 if by_position else None}, ("label",), "events", has_header, find
    )


def _label_role(number: int) -> str:
    return f"label {number + 1}" if number else "label"


def for_inference(config: RankConfig) -> TableRequest:
    """Asks for all columns."""

    def find(header: Sequence[str]) -> dict[str, int]:
        label = schemas.labels_and_roles(header, config).labels[0].column
        columns = {FEATURE + name: at for at, name in enumerate(names_of(header))}
        return {"label": names_of(header).index(label), **columns}

    label = config.label_column or config.action_column or ""
    return _request(find, by_position=re.match(r"[0-9]+($|[,<>=])", label) is not None)


def for_examples(schema: Schema, config: RankConfig) -> TableRequest:
    """A flag may say that a later file has another column for the user, the item or the time."""
    wanted = {_label_role(n): each.column for n, each in enumerate(schema.labels)} | _inputs(schema)
    if "action" in schema.roles:
        wanted["action"] = schema.roles["action"]
    if not schema.has_header:
        return _by_positions(wanted)

    def find(header: Sequence[str]) -> dict[str, int]:
        found = {}
        for role, name in wanted.items():
            flag = getattr(config, f"{role}_column", None) if role in schema.roles else None
            if flag and not (flag.isdecimal() and name in header):
                found[role] = position_of(flag, header, role)
            else:
                found |= _by_name(role, name, header, required=True)
        return found

    return _request(find, by_position=False)


def for_candidates(schema: Schema, *, is_text: bool) -> list[TableRequest]:
    """Returns the requests to try. Candidates may lack any column but the user and the item."""
    wanted, ids = _inputs(schema), {"user", "item"} & schema.roles.keys()
    has_names = schema.has_header or not is_text

    def find(header: Sequence[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        for role, name in wanted.items():
            found |= _by_name(role, name if has_names else None, header, required=role in ids)
        if not found:
            raise LogError(f"found none of the run's columns: {listed([*wanted.values()])}")
        return found

    return [_request(find, by_position=False), *([] if has_names else [_by_positions(wanted)])]


def _inputs(schema: Schema) -> dict[str, str]:
    roles = {role: name for role, name in schema.roles.items() if role != "action"}
    return roles | {FEATURE + name: name for name in schema.features}


def _by_positions(wanted: dict[str, str]) -> TableRequest:
    def find(header: Sequence[str]) -> dict[str, int]:
        return {role: position_of(at, header, role.split()[0]) for role, at in wanted.items()}

    return _request(find, by_position=True, has_header=False)


def _by_name(
    role: str, name: str | None, header: Sequence[str], *, required: bool
) -> dict[str, int]:
    """The user, the item and the time may also have one of their usual names."""
    what = role.split()[0]
    found = ColumnRequest({what: name}, ()).match(header) if name else {}
    if not found and role in EVENT_ROLES:
        found = ColumnRequest({role: None}, ()).match(header)
    if not found and required:
        raise LogError(f"found no column {name or what!r} for the {what} among {listed(header)}")
    return {role: found[what]} if found else {}


def schema_of(file: File, config: RankConfig) -> Schema | None:
    """Infers it from a file that was opened `for_inference`, unless that has no rows."""
    with errors_with_path(file.path):
        batch = next((batch for batch in file.batches() if len(batch["label"])), None)
        if batch is None:
            return None
        sample = {
            role.removeprefix(FEATURE): cells for role, cells in batch.items() if role != "label"
        }
    try:
        with errors_with_path(file.path):
            return schemas.inferred(file.header, sample, config)
    except BadValue as bad:
        with errors_with_location([file]):
            raise BadValue(FEATURE + bad.role, bad.text, bad.problem) from None


class Reader:
    """Converts files that were opened `for_examples` or `for_candidates`."""

    def __init__(self, schema: Schema, columns: Columns) -> None:
        self._schema, self._columns, self.dropped = schema, columns, 0
        self.positives = [Positives(_label_role(n), e.rule) for n, e in enumerate(schema.labels)]

    def read(self, files: list[File], *, first_second: int = 0) -> Examples | None:
        """Returns all rows, on disk and in the files' order. With no times they are 1 s apart."""
        spools, times = dict[str, Spool](), TimeColumn(self._columns)
        for file in files:
            with self._errors(file):
                for cells in self._batches(file):
                    part = self._converted(cells)
                    part = replace(part, starts_NJ=part.starts_NJ + len(spools.get("listed_V", ())))
                    for name, array in vars(part).items():
                        if name not in spools:
                            spools[name] = Spool(array.dtype, array.shape[1:])
                        spools[name].append(array)
                    if "time" in cells:
                        times.add(cells["time"])
        if not spools:
            return None
        examples = Examples(**{name: spool.finish() for name, spool in spools.items()})
        if "time" not in self._schema.roles:
            return replace(
                examples, micros_N=numbered(len(examples), SECOND, first_second * SECOND)
            )
        with errors_with_location(files):
            return replace(examples, micros_N=times.finish(beside_dates=False))

    def candidates(self, file: File, *, now: int) -> Iterator[tuple[Cells, Examples]]:
        """Yields each batch as the file has it and converted. With no times, all are at `now`."""
        with self._errors(file):
            for cells in self._batches(file):
                examples = self._converted(cells)
                micros = np.full(len(examples), now * SECOND)
                if "time" in cells:
                    (times := TimeColumn(self._columns)).add(cells["time"])
                    micros = times.finish(beside_dates=False)
                yield cells, replace(examples, micros_N=micros)

    @contextlib.contextmanager
    def _errors(self, file: File) -> Iterator[None]:
        with errors_with_location([file]), errors_with_path(file.path):
            yield

    def _batches(self, file: File) -> Iterator[Cells]:
        for batch in batches_of(file):
            kept, dropped = without_missing(batch, may_drop=self._columns.drop_missing)
            self.dropped += dropped
            if len(next(iter(kept.values()))):
                yield kept

    def _converted(self, cells: Cells) -> Examples:
        schema, count = self._schema, len(next(iter(cells.values())))
        empty = pa.repeat("", count)

        def stacked(columns: list[np.ndarray], dtype: type) -> np.ndarray:
            return np.array(columns, dtype).reshape(len(columns), count).T

        def feature(name: str) -> tuple[str, pa.Array]:
            return FEATURE + name, cells.get(FEATURE + name, empty)

        labels = [
            p.of(text_of(cells.get(_label_role(n), empty))) for n, p in enumerate(self.positives)
        ]
        numbers = [
            (numbers_of(*feature(n)) - mean) / sd for n, (mean, sd) in schema.numbers.items()
        ]
        lists = [list_keys(*feature(n), by_spaces=n.endswith(":token_seq")) for n in schema.lists]
        lengths_NJ = stacked([lengths for _, lengths in lists], np.int64)
        users, items = (
            id_keys(role, cells[role]) if role in cells else np.zeros(count, np.int64)
            for role in ("user", "item")
        )
        return Examples(
            labels_NL=stacked(labels, bool),
            outcomes_N=_outcomes(cells.get("action", empty), labels),
            users_N=users,
            items_N=items,
            micros_N=np.zeros(count, np.int64),
            numbers_NF=stacked(numbers, np.float32).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS),
            ids_NK=stacked([id_keys(*feature(name)) for name in schema.ids], np.int64),
            starts_NJ=offsets_of(lengths_NJ.T.ravel())[:-1].reshape(len(lists), count).T,
            lengths_NJ=lengths_NJ,
            listed_V=np.concatenate([users[:0], *(keys for keys, _ in lists)]),
        )


def _outcomes(actions: pa.Array, labels: list[np.ndarray]) -> Ints:
    """The lowest bits are the labels."""
    encoded = pc.dictionary_encode(actions)
    keys = hash_keys(map(normalize_action, encoded.dictionary.to_pylist())).numpy()
    bits = sum(each.astype(np.int64) << at for at, each in enumerate(labels))
    return (keys[encoded.indices.to_numpy()] << MOST_LABELS) + bits
