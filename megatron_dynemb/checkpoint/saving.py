"""Streams a job's tables to disk. Each rank writes the rows that it holds, as they lie."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from megatron_dynemb.checkpoint import job, manifest
from megatron_dynemb.checkpoint.parts import planes_of, write_part
from megatron_dynemb.checkpoint.reader import Section, StoredTable
from megatron_dynemb.checkpoint.writer import block_rows_of, part_name
from megatron_dynemb.errors import table_error
from megatron_dynemb.parallel import averaging, contents
from megatron_dynemb.parallel.groups import describe
from megatron_dynemb.parallel.saved_table import SECTIONS, Records
from megatron_dynemb.parallel.sharded_table import ShardedTable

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
    what = f"saving to {str(path)!r}"
    mine = job.each(what, lambda: speakers(tables))
    holders = job.gather(what, lambda: {t.name: t.placement.channel.ranks for t in mine})
    names = table_names(holders)
    data = path / job.first(what, lambda: manifest.begin(path).name)
    try:
        more = write_more(data)
        shares = write_all(what, mine, lambda t: _write(t, names.index(t.name), groups, data))

        def commit() -> None:
            stored = [joined([each[name] for each in shares if name in each]) for name in names]
            content = {"ranks": len(shares), "tables": [table.to_json() for table in stored]}
            manifest.commit(data, content | more)

        job.first(what, commit)
    except Exception:
        if job.rank_and_size()[0] == 0:
            manifest.abandon(data)
        raise


def speakers(tables: Sequence[ShardedTable]) -> list[ShardedTable]:
    """Makes each table's copies equal, and returns the tables of which this rank has the first.

    Column-wise tables lead, since writing them is collective and should not wait for another.
    """
    averaging.sync_now(tables)
    mine = [table for table in tables if table.placement.copy == 0]
    return sorted(mine, key=lambda table: not table.placement.spread.by_columns)


def write_all(
    what: str, tables: Sequence[ShardedTable], write: Callable[[ShardedTable], T]
) -> list[dict[str, T]]:
    """Each rank's results for its `speakers`. Collective over all ranks of the job.

    A rank that has failed still takes part in the other column-wise tables: their groups may have
    ranks that know nothing of the failure yet.
    """

    def write_mine() -> dict[str, T]:
        written: dict[str, T] = {}
        failure: Exception | None = None
        for table in tables:
            if failure is None or table.placement.spread.by_columns:
                try:
                    with contents.in_step(table, describe("writing", [table])):
                        written[table.name] = write(table)
                except Exception as error:
                    failure = failure or error
        if failure is not None:
            raise failure
        return written

    return job.gather(what, write_mine)


def write_section(
    table: ShardedTable,
    name: str,
    file: Path,
    items: range | Tensor,
    take: Callable[[Any], Records],
) -> Section:
    """Writes this rank's share of whole records; see `contents.whole_blocks`."""
    with contents.in_step(table, describe(f"writing the {name}", [table])):
        rows, empty, size, blocks = contents.whole_blocks(
            table, name, items, take, lambda empty: block_rows_of(planes_of(empty))
        )
        planes = planes_of(empty)
        part = write_part(file, planes, rows, size, blocks)
        deque(blocks, maxlen=0)  # other ranks' last blocks still need this one's columns
    return Section(planes, (part,))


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
    for name, source in contents.sources(table, with_state=table in groups).items():
        file = data / part_name(number, name, table.placement.channel.rank)
        sections[name] = write_section(table, name, file, range(source.rows), source.take)
    saved = contents.describe_table(table, groups.get(table))
    return StoredTable(saved=saved, sections=sections, folder=data)


def joined(shares: list[StoredTable]) -> StoredTable:
    """The whole table, from its ranks' shares."""
    first = shares[0]
    sections = {}
    for name, section in first.sections.items():
        if any(share.sections[name].planes != section.planes for share in shares):
            advice = "pass the optimizer on every rank or on none"
            raise table_error(first.saved.name, f"its ranks save different planes; {advice}")
        parts = tuple(part for share in shares for part in share.sections[name].parts)
        sections[name] = Section(section.planes, parts)
    totals = {name: sum(s.saved.counters[name] for s in shares) for name in first.saved.counters}
    return replace(first, saved=replace(first.saved, counters=totals), sections=sections)
