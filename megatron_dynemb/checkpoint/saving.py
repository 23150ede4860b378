"""Streams a job's tables to disk. Each rank writes the rows that it holds, as they lie."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from megatron_dynemb.checkpoint import manifest
from megatron_dynemb.checkpoint.parts import fields_of, write_part
from megatron_dynemb.checkpoint.reader import Section, StoredTable
from megatron_dynemb.checkpoint.writer import block_rows_of, part_name
from megatron_dynemb.comm import job
from megatron_dynemb.comm.group import raise_on_all_ranks
from megatron_dynemb.errors import table_error
from megatron_dynemb.policies import replica_sync
from megatron_dynemb.records import sources, whole_rows
from megatron_dynemb.records.saved_table import SECTIONS
from megatron_dynemb.store import Records
from megatron_dynemb.table.groups import label_of
from megatron_dynemb.table.sharded_table import ShardedTable

T = TypeVar("T")

Groups = Mapping[ShardedTable, dict[str, Any]]
"""The tables whose optimizer state is wanted, with their parameter groups."""


def save_tables(
    path: Path,
    tables: Sequence[ShardedTable],
    groups: Groups,
    write_more: Callable[[Path], dict[str, Any]] = lambda data: {},
) -> None:
    """Collective over all ranks of the job.

    `write_more` runs on all ranks, puts more files in the folder that it is given, and returns
    the manifest's entries for them. They are committed together with the tables.
    """
    label = f"saving to {str(path)!r}"
    mine = job.each(label, lambda: tables_to_write(tables))
    holders = job.gather(label, lambda: {t.name: t.placement.shard_group.ranks for t in mine})
    names = table_names(holders)
    data = path / job.first(label, lambda: manifest.begin(path).name)
    try:
        more = write_more(data)
        shares = write_all(label, mine, lambda t: _write(t, names.index(t.name), groups, data))

        def commit() -> None:
            stored = [
                join_shares([each[name] for each in shares if name in each]) for name in names
            ]
            content = {"ranks": len(shares), "tables": [table.to_json() for table in stored]}
            manifest.commit(data, content | more)

        job.first(label, commit)
    except Exception:
        if job.world().rank == 0:
            manifest.abandon(data)
        raise


def tables_to_write(tables: Sequence[ShardedTable]) -> list[ShardedTable]:
    """Makes each table's copies equal, and returns the tables of which this rank has the first.

    Column-wise tables lead, since writing them is collective and should not wait for another.
    """
    replica_sync.sync_now(tables)
    mine = [table for table in tables if table.placement.replica_id == 0]
    return sorted(mine, key=lambda table: not table.placement.shard_ranks.by_columns)


def write_all(
    label: str, tables: Sequence[ShardedTable], write: Callable[[ShardedTable], T]
) -> list[dict[str, T]]:
    """Each rank's results for its `tables_to_write`. Collective over all ranks of the job.

    A rank that has failed still takes part in the other column-wise tables: their groups may have
    ranks that know nothing of the failure yet.
    """

    def write_mine() -> dict[str, T]:
        written: dict[str, T] = {}
        failure: Exception | None = None
        for table in tables:
            if failure is None or table.placement.shard_ranks.by_columns:
                try:
                    label = label_of("writing", [table])
                    with raise_on_all_ranks(label, whole_rows.group_of(table)):
                        written[table.name] = write(table)
                except Exception as error:
                    failure = failure or error
        if failure is not None:
            raise failure
        return written

    return job.gather(label, write_mine)


def write_section(
    table: ShardedTable,
    name: str,
    file: Path,
    items: range | Tensor,
    take: Callable[[Any], Records],
) -> Section:
    """Writes this rank's share of whole records; see `whole_rows.whole_blocks`."""
    label = label_of(f"writing the {name}", [table])
    with raise_on_all_ranks(label, whole_rows.group_of(table)):
        rows, empty, size, blocks = whole_rows.whole_blocks(
            table, name, items, take, lambda empty: block_rows_of(fields_of(empty))
        )
        fields = fields_of(empty)
        part = write_part(file, fields, rows, size, blocks)
        deque(blocks, maxlen=0)  # other ranks' last blocks still need this one's columns
    return Section(fields, (part,))


def table_names(holders: list[dict[str, tuple[int, ...]]]) -> list[str]:
    groups: dict[str, tuple[int, ...]] = {}
    for held in holders:
        for name, ranks in held.items():
            if groups.setdefault(name, ranks) != ranks:
                problem = f"ranks {groups[name]} and {ranks} each hold their own table of this name"
                raise table_error(name, f"{problem}; a checkpoint needs a name for each")
    return sorted(groups)


def _write(table: ShardedTable, number: int, groups: Groups, data: Path) -> StoredTable:
    sections = dict.fromkeys(SECTIONS, Section())
    for name, source in sources.of_table(table, with_state=table in groups).items():
        file = data / part_name(number, name, table.placement.shard_group.rank)
        sections[name] = write_section(table, name, file, range(source.rows), source.take)
    saved = sources.describe_table(table, groups.get(table))
    return StoredTable(saved=saved, sections=sections, folder=data)


def join_shares(shares: list[StoredTable]) -> StoredTable:
    """The whole table, from its ranks' shares."""
    first = shares[0]
    sections = {}
    for name, section in first.sections.items():
        if any(share.sections[name].fields != section.fields for share in shares):
            advice = "pass the optimizer on every rank or on none"
            raise table_error(first.saved.name, f"its ranks save different fields; {advice}")
        parts = tuple(part for share in shares for part in share.sections[name].parts)
        sections[name] = Section(section.fields, parts)
    totals = {name: sum(s.saved.counters[name] for s in shares) for name in first.saved.counters}
    return replace(first, saved=replace(first.saved, counters=totals), sections=sections)
