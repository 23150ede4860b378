"""Exports for a chain of jobs, each of which starts from the checkpoint of the one before.

A job writes a full export and a delta with one token. So the next job's delta fits a server that
has loaded either. Both functions are collective over all ranks.
"""

from megatron_dynemb.checkpoint import saving
from megatron_dynemb.checkpoint.exports import exporting
from megatron_dynemb.checkpoint.exports.export_format import Export
from megatron_dynemb.checkpoint.parts import DTYPES
from megatron_dynemb.comm import job
from megatron_dynemb.files import Location
from megatron_dynemb.nn.model import Model, states_of
from megatron_dynemb.ops import read_write
from megatron_dynemb.table.access import Call
from megatron_dynemb.table.sharded_table import ShardedTable


def adopt(model: Model, base: Location) -> None:
    """Makes `base` the only export that the tables know of, unless loading has changed their rows.

    The tables must just have been loaded from the checkpoint that `base` was exported from.
    """
    label, tables = "adopting an export", states_of(model)
    export = job.each(label, lambda: Export.open(base))
    with Call(label, tables):
        fits = [
            read_write.num_rows(table) == export.table_rows.get(table.name)
            and _has_the_row_type_of(table, export)
            for table in tables
        ]
        all_fit = all(job.gather(label, lambda: all(fits)))
        for table in tables:
            table.set_exports([])
            if all_fit:
                exporting.Share(table, None, None).remember(export.token)


def _has_the_row_type_of(table: ShardedTable, export: Export) -> bool:
    stored, dtype = export.tables[table.name].sections["rows"].fields, table.spec.storage.dtype
    return all(DTYPES[each.dtype] == dtype for each in stored if each.name == "weights")


def export_with_delta(model: Model, full: Location, delta: Location, token: str) -> None:
    """There is a delta only if the tables have adopted an export."""
    label, tables = "exporting", states_of(model)
    known = job.gather(label, lambda: [entry["token"] for t in tables for entry in t.exports[:1]])
    base = next((each for of_rank in known for each in of_rank), None)
    for path, since in [(delta, base)] * (base is not None) + [(full, None)]:
        place = saving.folder_at(path, "an export")
        shares = {table: exporting.Share(table, since, None) for table in tables}
        with Call("an export", tables):
            exporting.write(f"exporting to {str(place)!r}", place, since, shares, token)
