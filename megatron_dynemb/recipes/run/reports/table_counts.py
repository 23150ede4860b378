"""What a run has admitted and evicted, from the counters in its checkpoint."""

from megatron_dynemb.checkpoint.reader import Checkpoint
from megatron_dynemb.files import Location

TableCounts = dict[str, dict[str, int]]

_COUNTERS = {"admitted": "inserts", "refused": "refusals", "evicted": "evictions"}
_MOST_LINES = 8


def table_counts(checkpoint: Location, start: Location | None) -> TableCounts:
    """Counts for each table since the checkpoint `start`, or since it was made."""
    before = {} if start is None else Checkpoint(start).tables
    counts = {}
    for name, table in Checkpoint(checkpoint).tables.items():
        now, then = table.saved.counters, before[name].saved.counters if before else {}
        totals = {word: now.get(key, 0) - then.get(key, 0) for word, key in _COUNTERS.items()}
        counts[name] = {"rows": table.rows, **totals}
    return counts


def in_words(counts: TableCounts) -> str:
    if len(counts) > _MOST_LINES:
        sums = {word: sum(each[word] for each in counts.values()) for word in ("rows", *_COUNTERS)}
        counts = {f"all {len(counts)} tables": sums}
    width = max(map(len, counts))
    rows = [("", ["rows", *_COUNTERS])]
    rows += [(name, [f"{count:,}" for count in each.values()]) for name, each in counts.items()]
    return "\n".join(name.ljust(width) + "".join(c.rjust(14) for c in row) for name, row in rows)
