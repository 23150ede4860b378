"""What a table counts: running totals for `Table.stats`, and its time."""

from collections.abc import Mapping
from dataclasses import dataclass, fields


@dataclass
class Counters:
    """Running totals of this rank. `TableStats` describes them, and checkpoints store them."""

    hits: int = 0
    inserts: int = 0
    evictions: int = 0
    refusals: int = 0
    forgotten_counts: int = 0
    promotions: int = 0
    ids: int = 0
    distinct_ids: int = 0
    bytes_sent: int = 0
    working_set_peak_bytes: int = 0

    def add(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            setattr(self, name, getattr(self, name) + amount)

    # The next three are `add` for the path of a lookup, where its keywords would cost too much.
    def add_ids(self, count: int) -> None:
        self.ids += count

    def add_distinct_ids(self, count: int) -> None:
        self.distinct_ids += count

    def add_bytes_sent(self, count: int) -> None:
        self.bytes_sent += count

    def note_working_set_bytes(self, size: int) -> None:
        self.working_set_peak_bytes = max(self.working_set_peak_bytes, size)

    def restore(self, totals: Mapping[str, int]) -> None:
        """Sets all counters. Those that `totals` lacks start from 0."""
        for counter in fields(self):
            setattr(self, counter.name, totals.get(counter.name, 0))


@dataclass
class Clock:
    """A table's time. Unlike the optimizer's step count, it outlives the optimizer."""

    steps: int = 0
    latest_score: int | None = None
    """The highest score that a lookup has supplied. Once there is one, it is the time."""

    @property
    def now(self) -> int:
        return self.steps if self.latest_score is None else self.latest_score

    def tick(self) -> None:
        self.steps += 1

    def note_score(self, score: int) -> None:
        self.latest_score = score if self.latest_score is None else max(self.latest_score, score)

    def restore(self, steps: int, latest_score: int | None) -> None:
        self.steps, self.latest_score = steps, latest_score
