"""A world size and a sharding of each kind, for operations on a whole table."""

import megatron_dynemb as de

EVERY_KIND = [
    (2, de.RowWise()),
    (3, de.RowWise()),
    (3, de.TableWise(rank=1)),
    (3, de.ColumnWise()),
    (3, de.ColumnWise(parts=2)),
    (2, de.Replicated()),
    (4, de.TableRowWise(ranks_per_host=2, host=1)),
    (4, de.RowWise(group_size=2)),
    (4, de.ColumnWise(group_size=2)),
    (4, de.RowWise(group_size=2, sync=de.Average())),
]
