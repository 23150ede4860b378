"""Streams a checkpoint into a job's tables.

Each block is read by one rank of a stage and sent on to its keys' owners, so the files know nothing
of ownership. A block is read twice: keeping it from the check to the load would double the memory.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch

from megatron_dynemb.checkpoint.manifest import MANIFEST
from megatron_dynemb.checkpoint.parts import Part, damaged, read_part
from megatron_dynemb.checkpoint.reader import Checkpoint, Section, StoredTable
from megatron_dynemb.checkpoint.saving import Groups
from megatron_dynemb.comm import job
from megatron_dynemb.comm.group import raise_on_all_ranks
from megatron_dynemb.errors import TableError
from megatron_dynemb.ops import routing
from megatron_dynemb.policies import eviction
from megatron_dynemb.records import restore
from megatron_dynemb.records.saved_table import check_records
from megatron_dynemb.store import Records
from megatron_dynemb.table.groups import label_of
from megatron_dynemb.table.sharded_table import ShardedTable


class Load:
    """`verify` checks the tables' files and changes nothing, and `apply` replaces the tables.

    Both are collective over all ranks of the job.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tables: Sequence[ShardedTable],
        groups: Groups,
        allow_missing: Collection[str] = (),
    ) -> None:
        self._label = f"loading {str(checkpoint.path)!r}"
        self._checkpoint, self._groups = checkpoint, groups
        held = checkpoint.tables
        self._tables = [t for t in tables if t.name in held or t.name not in allow_missing]

    def verify(self) -> Self:
        with raise_on_all_ranks(self._label, job.world()):
            self._loads = [
                _TableLoad(table, _find(self._checkpoint, table.name), self._groups)
                for table in self._tables
            ]
        job.each(self._label, self._reserve)
        return self

    def _reserve(self) -> None:
        # All sums come first, so that a rank that runs out of memory is missed in none.
        for load, rows in [(load, load.rows_to_own()) for load in self._loads]:
            restore.reserve(load.table, rows)

    def apply(self) -> None:
        job.each(self._label, self._fill)
        job.each(self._label, lambda: eviction.evict([load.table for load in self._loads]))

    def _fill(self) -> None:
        for load in self._loads:
            load.apply()


def _find(checkpoint: Checkpoint, name: str) -> StoredTable:
    try:
        return checkpoint.table(name)
    except TableError as error:
        raise TableError(f"{error}. If it is new, pass allow_missing=[{name!r}]") from None


class _TableLoad:
    def __init__(self, table: ShardedTable, stored: StoredTable, groups: Groups) -> None:
        self.table, self._folder, self._param_group = table, stored.folder, groups.get(table)
        self._group, self._label = table.placement.shard_group, label_of("load", [table])
        self._saved = saved = stored.saved
        self._sections = {name: s for name, s in stored.sections.items() if s.parts}
        where = f"checkpoint {str(stored.folder.parent)!r}"
        restore.check_table(table, saved, where)
        if self._param_group is not None:
            restore.check_optimizer(table, saved.optimizer, where)
        else:
            self._saved = replace(saved, optimizer=None)
        self._owned = {name: self._verify(stored, name) for name in self._sections}

    def _verify(self, stored: StoredTable, name: str) -> list[int]:
        """Reads this rank's blocks, and counts their keys for each owner."""
        try:
            check_records(stored.saved, name, _no_records(stored.sections[name]))
        except TableError as error:
            raise damaged(self._folder.parent / MANIFEST, f"is malformed: {error}") from None
        size = self._group.size
        counts = torch.zeros(size, dtype=torch.int64, device="cpu")
        for records in self._read(name):
            counts += restore.count_by_holder(self.table, records["keys"])
        return counts.tolist()

    def rows_to_own(self) -> dict[str, int]:
        group = self._group
        return {
            name: group.all_reduce(counts, torch.int64, label=self._label)[group.rank]
            for name, counts in self._owned.items()
        }

    def apply(self) -> None:
        table, group = self.table, self._group
        with raise_on_all_ranks(self._label, group, deferred=True):
            restore.start_over(table, self._saved, with_counters=group.rank == 0)
            table.optimizer.restore_steps(0)
            if self._param_group is not None and self._saved.optimizer is not None:
                restore.restore_optimizer(table, self._saved.optimizer, self._param_group)
        for name, section in self._sections.items():
            shares = share_out(section.parts, group.size)
            rounds = max(sum(len(blocks) for _, blocks in share) for share in shares)
            mine, nothing = self._read(name), _no_records(section, self._field_names(section))
            for _ in range(rounds):
                with raise_on_all_ranks(self._label, group, deferred=True):
                    records = next(mine, nothing)
                records = routing.to_holders(table, self._label, name, records)
                with raise_on_all_ranks(self._label, group, deferred=True):
                    restore.put(table, self._saved, name, records)
        group.handshake(self._label)

    def _field_names(self, section: Section) -> list[str]:
        return [
            p.name for p in section.fields if p.name != "state" or self._param_group is not None
        ]

    def _read(self, name: str) -> Iterator[Records]:
        section = self._sections[name]
        for part, blocks in share_out(section.parts, self._group.size)[self._group.rank]:
            yield from read_part(
                self._folder, part, section.fields, blocks, self._field_names(section)
            )


def share_out(parts: Sequence[Part], ranks: int) -> list[list[tuple[Part, list[int]]]]:
    """The blocks that each rank reads. Every part has a reader, even an empty one.

    Ranks own consecutive ranges of the hash, so with consecutive shares of the rows most of them
    stay on the rank that read them. On as many ranks as saved, all do.
    """
    if len(parts) == ranks and max(p.blocks for p in parts) <= 2 * min(p.blocks for p in parts) + 1:
        return [[(part, list(range(part.blocks)))] for part in parts]
    shares: list[dict[Part, list[int]]] = [{} for _ in range(ranks)]
    total, before = sum(part.rows for part in parts), 0
    for part in parts:
        if not part.rows:
            shares[0][part] = []
        for block in range(part.blocks):
            rows = part.rows_in(block)
            shares[(before + rows // 2) * ranks // total].setdefault(part, []).append(block)
            before += rows
    return [list(share.items()) for share in shares]


def _no_records(section: Section, names: Collection[str] | None = None) -> Records:
    return {p.name: p.empty(0) for p in section.fields if names is None or p.name in names}
