"""Turns the tables of a DynamicEmb dump into a checkpoint."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron_dynemb.checkpoint.dynamicemb.dump_files import Columns, DumpedTable
from megatron_dynemb.checkpoint.dynamicemb.dump_settings import AGES, COUNTS
from megatron_dynemb.checkpoint.new_folder import new_folder
from megatron_dynemb.checkpoint.reader import StoredTable
from megatron_dynemb.checkpoint.writer import Writer
from megatron_dynemb.config import LFU, LRU, SGD, CustomScore, Eviction, Storage, TableSpec
from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.records.saved_table import SavedOptimizer, SavedTable
from megatron_dynemb.store import Records


def import_dump(
    tables: Sequence[DumpedTable], path: Path, score_column: int | None = None
) -> list[StoredTable]:
    """Streams the tables into a new folder. `score_column` picks one of two scores for each key."""
    compound = [table.name for table in tables if _scores_per_key(table) == 2]
    if compound and score_column is None:
        raise table_error(
            compound[0],
            "the dump has two scores for each key and does not say which is which; pass "
            "--score-column 0 or 1, the one that its evict_strategy is about",
        )
    if score_column is not None and not compound:
        raise TableError("--score-column is for tables with two scores for each key; none has")
    with new_folder(path) as folder, Writer(folder) as writer:
        return [_add(writer, table, score_column or 0) for table in tables]


def _scores_per_key(table: DumpedTable) -> int:
    return table.rows.fields["scores"].width if "scores" in table.rows.fields else 0


def _eviction(table: DumpedTable) -> Eviction | None:
    settings = table.settings
    if not _scores_per_key(table):
        return None
    if settings.strategy == COUNTS:
        return LFU()
    return LRU() if settings.strategy == AGES or settings.step_score is not None else CustomScore()


def _add(writer: Writer, table: DumpedTable, score_column: int) -> StoredTable:
    settings, eviction = table.settings, _eviction(table)
    column = score_column if _scores_per_key(table) == 2 else 0
    clock_steps, latest_score = 0, None
    if isinstance(eviction, CustomScore):
        scores = Columns({"scores": table.rows.fields["scores"]}, table.rows.rows_by_rank)
        highest = (int(batch["scores"][:, column].max()) for batch in scores.batches())
        latest_score = max(highest, default=None)
    elif isinstance(eviction, LRU) and settings.strategy != AGES:
        clock_steps = settings.step_score or 0

    has_state = "state" in table.rows.fields or isinstance(settings.rule, SGD)
    storage = Storage(dtype=settings.dtype)
    saved = SavedTable.of(
        TableSpec(name=table.name, dim=table.dim, eviction=eviction, storage=storage),
        optimizer=SavedOptimizer.of(settings.rule, settings.iters) if has_state else None,
        clock_steps=clock_steps,
        latest_score=latest_score,
    )
    return writer.add_table(saved, _rows(table, column), _counters(table))


def _rows(table: DumpedTable, score_column: int) -> Iterator[Records]:
    for records in table.rows.batches():
        records["keys"] = records["keys"][:, 0]
        if "state" in records:
            records["state"] = records["state"].float()
        if "scores" in records:
            scores = records["scores"][:, score_column]
            if table.settings.strategy == AGES:
                # The table's clock starts at 0: the order is kept, and every new use is later.
                records["scores"] = -scores.clamp(min=0)
            else:
                records["scores"] = _below_2_to_63(table, "score", scores)
        yield records


def _counters(table: DumpedTable) -> Iterator[Records]:
    for records in table.counters.batches():
        counts = _below_2_to_63(table, "admission count", records["weights"])
        # No threshold is above 2**24, up to which float32 is exact.
        yield {"keys": records["keys"][:, 0], "weights": counts.clamp(max=2**24).to(torch.float32)}


def _below_2_to_63(table: DumpedTable, label: str, unsigned: Tensor) -> Tensor:
    for value in unsigned[unsigned < 0][:1].tolist():
        raise table_error(table.name, f"the dump has the {label} {value + 2**64}, beyond int64")
    return unsigned
