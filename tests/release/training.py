"""Seeded training, reduced to hashes of its bits. It uses public names only.

    python -m tests.release.training PATTERN

rewrites the lines of `training.txt` whose names match a regular expression. That is for a change
that means to alter those results, and whose commit says why.
"""

import contextlib
import hashlib
import itertools
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import megatron_dynemb as de
from tests.ranks import RankPools
from tests.workload import rank_and_world

PINNED = Path(__file__).with_suffix(".txt")
PARTS = "outputs", "keys", "rows", "state", "scores"
DIM, STEPS, MICROBATCHES, BAGS, KEYS = 19, 4, 2, 6, 90

RULES = {
    "SGD": de.SGD(lr=0.1, weight_decay=0.01),
    "Adam": de.Adam(lr=0.1, weight_decay=0.01),
    "Adagrad": de.Adagrad(lr=0.1, weight_decay=0.01, initial_accumulator_value=0.1),
    "RowWiseAdagrad": de.RowWiseAdagrad(lr=0.1, weight_decay=0.01),
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
EVICTIONS = {
    "unbounded": {},
    "LRU": {"capacity": 40, "eviction": de.LRU()},
    "LFU": {"capacity": 40, "eviction": de.LFU()},
    "TTL": {"eviction": de.TTL(2)},
    "CustomScore": {"capacity": 40, "eviction": de.CustomScore()},
    "MinFrequency": {"capacity": 40, "admission": de.MinFrequency(3, counters=30)},
}


class Layout(NamedTuple):
    ranks: int
    sharding: object
    pooling: str


LAYOUTS = {
    "alone/rows": Layout(1, de.RowWise(), "rows"),
    "RowWise/rows": Layout(3, de.RowWise(), "rows"),
    "RowWise/owner": Layout(3, de.RowWise(), "owner"),
    "TableWise/rows": Layout(2, de.TableWise(), "rows"),
    "TableWise/owner": Layout(2, de.TableWise(), "owner"),
    "TableRowWise/rows": Layout(4, de.TableRowWise(ranks_per_host=2), "rows"),
    "TableRowWise/owner": Layout(4, de.TableRowWise(ranks_per_host=2), "owner"),
    "ColumnWise/rows": Layout(3, de.ColumnWise(), "rows"),
    "Replicated/rows": Layout(3, de.Replicated(), "rows"),
    "2D/rows": Layout(4, de.RowWise(group_size=2), "rows"),
    "2D/owner": Layout(4, de.RowWise(group_size=2), "owner"),
    "Average/rows": Layout(4, de.RowWise(group_size=2, sync=de.Average(2)), "rows"),
    "AsyncAverage/rows": Layout(2, de.Replicated(sync=de.Average(2, asynchronous=True)), "rows"),
}


def cases_of(layout):
    """One rank has every combination. More ranks have every rule with every type of row, and take
    the evictions in turn."""
    if LAYOUTS[layout].ranks == 1:
        return list(itertools.product(RULES, DTYPES, EVICTIONS))
    evictions, first = list(EVICTIONS), list(LAYOUTS).index(layout)
    return [
        (rule, dtype, evictions[(first + r + 2 * d) % len(evictions)])
        for r, rule in enumerate(RULES)
        for d, dtype in enumerate(DTYPES)
    ]


def numbers(label, *shape):
    """Integers below 2^32 that depend on no library's generator."""
    data = hashlib.shake_128(label.encode()).digest(4 * int(np.prod(shape)))
    return torch.from_numpy(np.frombuffer(data, "<u4").astype(np.int64)).view(shape)


def fractions(label, *shape):
    """From -1 to 1, with full mantissas, so that the order of a sum shows in its bits."""
    return (numbers(label, *shape) >> 8).float() / 2**23 - 1


def keys(label, count):
    """Skewed, and spread over int64."""
    return (numbers(label, 2, count) % KEYS).amin(0) * 0x2545F4914F6CDD1D


def features(label):
    inputs = {"each": keys(f"{label} each", BAGS)}
    for mode in ("sum", "mean", "max"):
        lengths = numbers(f"{label} {mode} lengths", BAGS) % 5
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        count = int(offsets[-1])
        weights = fractions(f"{label} weights", count) if mode == "sum" else None
        inputs[mode] = de.Jagged(keys(f"{label} {mode}", count), offsets, weights)
    return inputs


def digest(*tensors):
    data = b"".join(each.contiguous().numpy().tobytes() for each in tensors)
    return hashlib.sha256(data).digest()


def train(layout, rule, dtype, eviction):
    """This rank's digest of each of `PARTS`."""
    table = de.Table(
        "pinned",
        DIM,
        optimizer=RULES[rule],
        sharding=layout.sharding,
        storage=de.Storage(dtype=DTYPES[dtype]),
        exchange=de.Exchange(pooling=layout.pooling),
        **EVICTIONS[eviction],
    )
    bags = {mode: de.EmbeddingBag(table, mode=mode) for mode in ("sum", "mean", "max")}
    collection = de.EmbeddingCollection({"each": de.Embedding(table), **bags})
    optimizer, seen = de.EmbeddingOptimizer(collection), []
    for step in range(STEPS):
        for microbatch in range(MICROBATCHES):
            label = f"{step} {microbatch} {rank_and_world()[0]}"
            inputs, scores = features(label), None
            if eviction == "CustomScore":
                ids = {name: f.values if name in bags else f for name, f in inputs.items()}
                scores = {n: numbers(f"{label} {n} scores", len(ids[n])) % 99 for n in ids}
            outputs = list(collection(inputs, scores=scores).values())
            torch.autograd.backward(outputs, list(fractions(f"{label} upstream", 4, BAGS, DIM)))
            seen += [output.detach() for output in outputs]
        optimizer.step()
        optimizer.zero_grad()
    if layout.sharding.sync is not None:
        table.sync()
    return digest(*seen), *contents(table, optimizer)


def contents(table, optimizer):
    """Digests of this rank's keys, rows, state and scores, in the order of the keys."""
    parts = [*table.local_rows()] or [(torch.empty(0, dtype=torch.int64), torch.empty(0))]
    stored, order = torch.cat([each for each, _ in parts]).sort()
    rows = torch.cat([each for _, each in parts])[order]
    saved = optimizer.state_dict()["tables"][table.name]
    state = [saved["state"][saved["keys"].argsort()]] if "state" in saved else []
    scores = []
    with contextlib.suppress(de.TableError):  # a table without eviction has none
        scores.append(table.scores(stored))
    return digest(stored), digest(rows), digest(*state), digest(*scores)


def _train_all(layout):
    return [train(LAYOUTS[layout], *case) for case in cases_of(layout)]


def hashes(ranks, layout):
    """For each case's name, the hash of each part over all ranks."""
    by_rank, found = ranks(LAYOUTS[layout].ranks).run(_train_all, layout), {}
    for case, *results in zip(cases_of(layout), *by_rank, strict=True):
        parts = (hashlib.sha256(b"".join(part)) for part in zip(*results, strict=True))
        found["/".join([layout, *case])] = [part.hexdigest()[:8] for part in parts]
    return found


def pinned():
    lines = (line.split() for line in PINNED.read_text().splitlines()[1:])
    return {name: parts for name, *parts in lines}


def rewrite(pattern):
    lines = pinned()
    with contextlib.closing(RankPools()) as ranks:
        for layout in LAYOUTS:
            lines |= {n: h for n, h in hashes(ranks, layout).items() if re.search(pattern, n)}
    lines = {"layout/pooling/rule/type/eviction": PARTS, **lines}
    text = (f"{name:<56}{''.join(f'{p:<9}' for p in parts)}" for name, parts in lines.items())
    PINNED.write_text("".join(line.rstrip() + "\n" for line in text))


if __name__ == "__main__":
    from tests.release import training  # by the name under which the ranks import it

    training.rewrite(sys.argv[1])
