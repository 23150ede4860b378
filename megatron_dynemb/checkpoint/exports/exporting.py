"""`de.export`: all rows of a running job's tables, or what has changed since an earlier export."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_dynemb.checkpoint import manifest, saving
from megatron_dynemb.checkpoint.background import handle
from megatron_dynemb.checkpoint.exports import export_format
from megatron_dynemb.checkpoint.exports.export_format import ROW_TYPES, Export, converted
from megatron_dynemb.checkpoint.reader import Section, StoredTable
from megatron_dynemb.comm import job
from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.files import Location, PathOrUrl
from megatron_dynemb.nn.model import Model, states_of
from megatron_dynemb.records.saved_table import SavedTable
from megatron_dynemb.records.whole_rows import Request
from megatron_dynemb.store import Records
from megatron_dynemb.table.access import Call
from megatron_dynemb.table.sharded_table import ShardedTable

KEPT_TOKENS = 16
"""A table logs deleted keys back to the oldest token that it honours."""
_SCAN_ROWS = 1 << 20


def export(
    model: Model,
    path: PathOrUrl,
    since: str | None = None,
    dtype: torch.dtype | None = None,
) -> str:
    """Writes the keys and rows of the model's tables for serving, and returns the export's token.

    Collective over all ranks of the job, also those without tables. The export appears whole or
    not at all.

    Args:
        path: A folder or URL that all ranks reach. An export that is there is replaced.
        since: The token of one of the last 16 exports. Only the rows changed and the keys deleted
            since then are written.
        dtype: float32, bfloat16 or float16. Unset, it is the base's, or else each table's own.
    """
    place, shares = job.begin(
        "de.export", lambda: (saving.folder_at(path, "an export"), _prepare(model, since, dtype))
    )
    handle.finish_earlier(only_at=place)
    with Call("an export", [*shares]):
        label = f"exporting to {str(place)!r} (since={since!r}, dtype={dtype})"
        return write(label, place, since, shares, export_format.new_token())


def write(
    label: str,
    place: Location,
    since: str | None,
    shares: Mapping[ShardedTable, "Share"],
    token: str,
) -> str:
    """Returns rank 0's `token`, which the export gets."""
    mine, numbers = saving.assign_tables(label, [*shares])
    if not numbers:
        raise TableError("de.export got a model that has no de.Table on any rank")

    with saving.data_folder(label, place, lambda: export_format.begin(place, since)) as data:
        job.each(label, lambda: [table.shard.track_changes() for table in shares])
        requests = job.each(label, lambda: [r for t in mine for r in shares[t].requests()])

        def write_rows() -> dict[str, tuple[StoredTable, int]]:
            sections = saving.write_sections(data, numbers, requests)
            return {table.name: shares[table].describe(sections[table], data) for table in mine}

        written = job.gather(label, write_rows)
        token = job.first(label, lambda: _commit(data, token, since, written))
    for share in shares.values():
        share.remember(token)
    return token


def _prepare(model: Model, since: Any, dtype: Any) -> dict[ShardedTable, "Share"]:
    if not isinstance(since, str | None):
        raise TableError(f"since takes a token that de.export returned, not {since!r}")
    if dtype not in (None, *ROW_TYPES):
        raise TableError(f"an export's dtype is one of {[*ROW_TYPES]}, not {dtype!r}")
    return {table: Share(table, since, dtype) for table in states_of(model)}


def _commit(
    data: Location,
    token: str,
    base: str | None,
    ranks: Sequence[Mapping[str, tuple[StoredTable, int]]],
) -> str:
    shares = saving.by_name(ranks)
    export = Export(
        token=token,
        base=base,
        tables={name: saving.join_shares([s for s, _ in each]) for name, each in shares.items()},
        table_rows={name: sum(rows for _, rows in each) for name, each in shares.items()},
    )
    manifest.commit(data, export.content(len(ranks)))
    return export.token


class Share:
    """This rank's part in the export of one table."""

    def __init__(self, table: ShardedTable, since: str | None, dtype: torch.dtype | None) -> None:
        self.table = table
        self._dtype = dtype or table.spec.storage.dtype
        self._generation = None
        if since is None:
            return
        advice = "write a full export, with since=None"
        base = next((entry for entry in table.exports if entry["token"] == since), None)
        if base is None:
            problem = (
                f"{since!r} is not the token of one of its last {KEPT_TOKENS} exports. A resumed "
                "job knows only the exports from before its checkpoint"
            )
            raise table_error(table.name, f"{problem}; {advice}")
        # Loading into another type rounds every row, and stamps none.
        if base["storage"] != ROW_TYPES[table.spec.storage.dtype]:
            raise table_error(table.name, f"its Storage.dtype has changed since the base; {advice}")
        (self._dtype,) = (kind for kind, name in ROW_TYPES.items() if name == base["dtype"])
        if dtype not in (None, self._dtype):
            problem = f"the base has rows of {self._dtype}, so a delta cannot have {dtype}"
            raise table_error(table.name, f"{problem}; leave dtype unset, or {advice}")
        self._generation = base["generation"]

    def requests(self) -> list[Request]:
        """The records to write."""
        table, shard = self.table, self.table.shard

        def take_rows(rows: range | Tensor) -> Records:
            records = shard.take(rows, ["keys", "weights"])
            return {**records, "weights": converted(table.name, records["weights"], self._dtype)}

        if self._generation is None:
            return [Request(table, "rows", range(len(shard)), take_rows)]
        changed, deleted = self._changes(self._generation)
        return [
            Request(table, "rows", changed, take_rows),
            Request(table, "deleted", deleted, lambda keys: {"keys": keys}),
        ]

    def describe(self, sections: Mapping[str, Section], data: Location) -> tuple[StoredTable, int]:
        """What was written, and how many rows this rank holds."""
        written = export_format.exported_table(SavedTable.of(self.table.spec), sections, data)
        return written, self.table.counted_rows

    def _changes(self, generation: int) -> tuple[Tensor, Tensor]:
        """The numbers of the changed rows, and the keys that have gone and not come back."""
        shard = self.table.shard
        log, rows = shard.track_changes(), range(len(shard))
        pieces = [rows[at : at + _SCAN_ROWS] for at in rows[::_SCAN_ROWS]] or [rows]
        changed = torch.cat([log.changed_since(generation, piece) for piece in pieces])
        keys, generations = log.deleted()
        keys = keys[generations >= generation].unique()
        return changed, keys[shard.find(keys) < 0]

    def remember(self, token: str) -> None:
        """Only once the export is committed, so that a failed one leaves the chain as it was."""
        table, log = self.table, self.table.shard.track_changes()
        log.next_generation()
        types = {"dtype": ROW_TYPES[self._dtype], "storage": ROW_TYPES[table.spec.storage.dtype]}
        entry = {"token": token, "generation": log.generation, **types}
        table.set_exports([*table.exports, entry][-KEPT_TOKENS:])
        log.forget_before(table.exports[0]["generation"])
