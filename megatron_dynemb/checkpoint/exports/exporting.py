"""`de.export`: all rows of a running job's tables, or what has changed since an earlier export."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_dynemb.checkpoint import manifest, saving
from megatron_dynemb.checkpoint.exports import export_format
from megatron_dynemb.checkpoint.exports.export_format import ROW_TYPES, Export, converted
from megatron_dynemb.checkpoint.reader import Section, StoredTable
from megatron_dynemb.checkpoint.writer import part_name
from megatron_dynemb.comm import job
from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.nn.model import Model, states_of
from megatron_dynemb.records.saved_table import SavedTable
from megatron_dynemb.store import Records
from megatron_dynemb.table.sharded_table import ShardedTable

KEPT_TOKENS = 16
"""A table logs deleted keys back to the oldest token that it honours."""
_SCAN_ROWS = 1 << 20


def export(
    model: Model,
    path: str | os.PathLike[str],
    since: str | None = None,
    dtype: torch.dtype | None = None,
) -> str:
    """Writes the keys and rows of the model's tables for serving, and returns the export's token.

    Collective over all ranks of the job, also those without tables. The export appears whole or
    not at all.

    Args:
        path: A folder that all ranks reach. An export that is there is replaced.
        since: The token of one of the last 16 exports. Only the rows changed and the keys deleted
            since then are written.
        dtype: float32, bfloat16 or float16. Unset, it is the base's, or else each table's own.
    """
    shares = job.begin("de.export", lambda: _prepare(model, path, since, dtype))
    label = f"exporting to {os.fspath(path)!r} (since={since!r}, dtype={dtype})"
    by_table = {share.table: share for share in shares}
    mine = job.each(label, lambda: saving.tables_to_write([*by_table]))
    holders = job.gather(label, lambda: {t.name: t.placement.shard_group.ranks for t in mine})
    if not (names := saving.table_names(holders)):
        raise TableError("de.export got a model that has no de.Table on any rank")

    data = Path(path) / job.first(label, lambda: export_format.begin(Path(path), since).name)
    try:
        job.each(label, lambda: [share.table.shard.track_changes() for share in shares])
        written = saving.write_all(
            label, mine, lambda table: by_table[table].write(data, names.index(table.name))
        )
        token = job.first(label, lambda: _commit(data, since, names, written))
    except Exception:
        if job.world().rank == 0:
            manifest.abandon(data)
        raise
    for share in shares:
        share.remember(token)
    return token


def _prepare(model: Model, path: Any, since: Any, dtype: Any) -> list["_Share"]:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TableError(f"the path of an export must name a folder, not {path!r}")
    if not isinstance(since, str | None):
        raise TableError(f"since takes a token that de.export returned, not {since!r}")
    if dtype not in (None, *ROW_TYPES):
        raise TableError(f"an export's dtype is one of {[*ROW_TYPES]}, not {dtype!r}")
    return [_Share(table, since, dtype) for table in states_of(model)]


def _commit(
    data: Path, base: str | None, names: list[str], ranks: list[dict[str, tuple[StoredTable, int]]]
) -> str:
    shares = {name: [rank[name] for rank in ranks if name in rank] for name in names}
    export = Export(
        token=export_format.new_token(),
        base=base,
        tables={name: saving.join_shares([share for share, _ in shares[name]]) for name in names},
        table_rows={name: sum(rows for _, rows in shares[name]) for name in names},
    )
    manifest.commit(data, export.content(len(ranks)))
    return export.token


class _Share:
    """This rank's part in the export of one table."""

    def __init__(self, table: ShardedTable, since: str | None, dtype: torch.dtype | None) -> None:
        self.table, self._rank = table, table.placement.shard_group.rank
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

    def write(self, data: Path, number: int) -> tuple[StoredTable, int]:
        """What was written, and how many rows this rank holds."""
        table, shard = self.table, self.table.shard

        def section(name: str, items: range | Tensor, take: Callable[[Any], Records]) -> Section:
            file = data / part_name(number, name, self._rank)
            return saving.write_section(table, name, file, items, take)

        def take_rows(rows: range | Tensor) -> Records:
            records = shard.take(rows, ["keys", "weights"])
            return {**records, "weights": converted(table.name, records["weights"], self._dtype)}

        if self._generation is None:
            sections = {"rows": section("rows", range(len(shard)), take_rows)}
        else:
            changed, deleted = self._changes(self._generation)
            sections = {
                "rows": section("rows", changed, take_rows),
                "deleted": section("deleted", deleted, lambda keys: {"keys": keys}),
            }
        written = export_format.exported_table(SavedTable.of(table.spec), sections, data)
        return written, table.counted_rows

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
