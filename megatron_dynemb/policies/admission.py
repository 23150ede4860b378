"""Admission: a key gets a row once it has been used often enough. Its owner does the counting."""

from collections.abc import Sequence

from megatron_dynemb import kernels
from megatron_dynemb.kernels.step import Admission
from megatron_dynemb.table.sharded_table import ShardedTable


def admissions_of(tables: Sequence[ShardedTable]) -> dict[int, Admission]:
    """Describes the tables that have admission to the kernels, by their places in `tables`."""
    return {
        i: Admission(t.step.owner_grads.view, counts.view, t.spec.admission.count, t.clock.steps)
        for i, t in enumerate(tables)
        if t.spec.admission is not None and (counts := t.admission_counts) is not None
    }


def admit(tables: Sequence[ShardedTable]) -> None:
    """Counts the uses of keys that are not stored, and keeps those with too few from the update."""
    if admissions := admissions_of(tables):
        key_counts = [tables[i].step.reserved_keys for i in admissions]
        kernels.step.admit(list(admissions.values()), key_counts)
