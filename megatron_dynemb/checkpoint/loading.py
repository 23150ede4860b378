"""Streams a checkpoint into a job's tables.

Each block is read by one rank of a stage and sent on to its keys' owners, so the files know nothing
of ownership. A block is read twice: keeping it from the check to the load would double the memory.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from megatron_dynemb.checkpoint import job
from megatron_dynemb.checkpoint.manifest import MANIFEST
from megatron_dynemb.checkpoint.parts import Part, damaged, read_part
from megatron_dynemb.checkpoint.reader import Checkpoint, Section, StoredTable
from megatron_dynemb.checkpoint.saving import Groups
from megatron_dynemb.errors import TableError
from megatron_dynemb.parallel import access, bounds, contents
from megatron_dynemb.parallel.groups import describe
from megatron_dynemb.parallel.saved_table import Records, check_records
from megatron_dynemb.parallel.sharded_table import ShardedTable


class Load:
    """Making one verifies the tables' files and changes nothing; `apply` replaces the tables.

    Both are collective over all ranks of the job.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tables: Sequence[ShardedTable],
        groups: Groups,
        allow_missing: Collection[str] = (),
    ) -> None:
        self._what = what = f"loading {str(checkpoint.path)!r}"
        held = checkpoint.tables
        wanted = [
            table for table in tables if table.name in held or table.name not in allow_missing
        ]
        self._loads = job.each(
            what, lambda: [_TableLoad(t, _find(checkpoint, t.name), groups) for t in wanted]
        )
        job.each(what, self._reserve)

    def _reserve(self) -> None:
        # All sums come first, so that a rank that runs out of memory is missed in none.
        for load, rows in [(load, load.rows_to_own()) for load in self._loads]:
            contents.reserve(load.table, rows)

    def apply(self) -> None:
        job.each(self._what, self._fill)
        job.each(self._what, lambda: bounds.enforce([load.table for load in self._loads]))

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
        self.table, self._folder, self._group = table, stored.folder, groups.get(table)
        self._channel, self._what = table.placement.channel, describe("load", [table])
        self._saved = saved = stored.saved
        self._sections = {name: s for name, s in stored.sections.items() if s.parts}
        where = f"checkpoint {str(stored.folder.parent)!r}"
        contents.check_table(table, saved, where)
        if self._group is not None:
            contents.check_optimizer(table, saved.optimizer, where)
        else:
            self._saved = replace(saved, optimizer=None)
        self._owned = {name: self._verify(stored, name) for name in self._sections}

    def _verify(self, stored: StoredTable, name: str) -> list[int]:
        """Reads this rank's blocks, and counts their keys for each owner."""
        try:
            check_records(stored.saved, name, _no_records(stored.sections[name]))
        except TableError as error:
            raise damaged(self._folder.parent / MANIFEST, f"is malformed: {error}") from None
        size = self._channel.size
        counts = torch.zeros(size, dtype=torch.int64, device="cpu")
        for records in self._read(name):
            counts += contents.count_by_holder(self.table, records["keys"])
        return counts.tolist()

    def rows_to_own(self) -> dict[str, int]:
        channel = self._channel
        return {
            name: channel.sum(self._what, counts, torch.int64)[channel.rank]
            for name, counts in self._owned.items()
        }

    def apply(self) -> None:
        table, channel = self.table, self._channel
        with channel.sharing_errors(self._what):
            contents.start_over(table, self._saved, totals=channel.rank == 0)
            table.steps = 0
            if self._group is not None and self._saved.optimizer is not None:
                contents.restore_optimizer(table, self._saved.optimizer, self._group)
        for name, section in self._sections.items():
            shares = share_out(section.parts, channel.size)
            rounds = max(sum(len(blocks) for _, blocks in share) for share in shares)
            mine, nothing = self._read(name), _no_records(section, self._planes(section))
            for _ in range(rounds):
                with channel.sharing_errors(self._what):
                    records = next(mine, nothing)
                records = access.to_holders(table, self._what, name, records)
                with channel.sharing_errors(self._what):
                    contents.put(table, self._saved, name, records)
        channel.agree(self._what)

    def _planes(self, section: Section) -> list[str]:
        return [p.name for p in section.planes if p.name != "state" or self._group is not None]

    def _read(self, name: str) -> Iterator[Records]:
        section = self._sections[name]
        for part, blocks in share_out(section.parts, self._channel.size)[self._channel.rank]:
            yield from read_part(self._folder, part, section.planes, blocks, self._planes(section))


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
    return {p.name: p.empty(0) for p in section.planes if names is None or p.name in names}
