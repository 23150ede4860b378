"""A bounded table as a plain dict, written from the docs. Rows have one element, under Adagrad."""

import math
from collections import Counter
from dataclasses import dataclass

import megatron_dynemb as de


@dataclass
class Row:
    weight: float = 0.0
    squares: float = 0.0
    score: int = 0


class DictTable:
    def __init__(self, capacity=None, eviction=None, admission=None):
        self.capacity, self.eviction, self.admission = capacity, eviction, admission
        self.rows, self.counts = {}, {}  # counts: key -> (step of last use, uses)
        self.steps, self.latest = 0, None
        self.stats = Counter(hits=0, inserts=0, evictions=0, refusals=0, forgotten_counts=0)
        self.skip()

    @property
    def now(self):
        return self.steps if self.latest is None else self.latest

    def skip(self):
        self.gradient, self.uses, self.supplied = Counter(), Counter(), {}

    def backward(self, keys, count=True, scores=None):
        """Each id has the gradient 1."""
        self.gradient.update(keys)
        self.uses.update(keys if count else ())
        for key, score in zip(keys, scores or (), strict=False):
            self.supplied[key] = max(self.supplied.get(key, score), score)

    def step(self):
        self.steps += 1
        for score in self.supplied.values():
            self.latest = score if self.latest is None else max(self.latest, score)
        for key, gradient in self.gradient.items():
            uses, new = self.uses[key], key not in self.rows
            if new and not (uses := self._admitted_uses(key, uses)):
                continue
            row = self.rows.setdefault(key, Row())
            row.squares += gradient**2
            row.weight -= gradient / math.sqrt(row.squares)
            if uses:
                self.stats["inserts" if new else "hits"] += 1
                time = self.supplied.get(key, self.now)
                if isinstance(self.eviction, de.LFU):
                    row.score += uses
                else:
                    row.score = time if new else max(row.score, time)
        self.skip()
        self._evict()

    def _admitted_uses(self, key, uses):
        if not uses or self.admission is None:
            return uses
        uses += self.counts.pop(key, (0, 0))[1]
        if uses >= self.admission.count:
            return uses
        self.counts[key] = self.steps, uses
        self.stats["refusals"] += 1
        return 0

    def write(self, keys, weight):
        for key in set(keys):
            self.stats["inserts"] += key not in self.rows
            score = 0 if isinstance(self.eviction, de.LFU) else self.now
            self.rows.setdefault(key, Row(score=score)).weight = weight
            self.counts.pop(key, None)
        self._evict()

    def erase(self, keys):
        for key in keys:
            self.rows.pop(key, None)
            self.counts.pop(key, None)

    def _evict(self):
        order = sorted(self.rows, key=lambda key: (self.rows[key].score, key))
        if isinstance(self.eviction, de.TTL):
            order = [key for key in order if self.now - self.rows[key].score < self.eviction.age]
        kept = order[-self.capacity :] if self.capacity else order
        self.stats["evictions"] += len(self.rows) - len(kept)
        self.rows = {key: self.rows[key] for key in kept}
        if self.admission is not None:
            order = sorted(self.counts, key=lambda key: (self.counts[key][0], key))
            self.stats["forgotten_counts"] += len(order[: -self.admission.counters])
            self.counts = {key: self.counts[key] for key in order[-self.admission.counters :]}
