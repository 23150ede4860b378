"""A generated log of impressions, and the two rankers in plain torch, one example at a time."""

import csv
import math
import random

import torch
import torch.nn.functional as F

import megatron_dynemb as de
from tests.recipes.hstu.reference import TIME_BUCKETS, _norm

START = 1_700_000_000
GENRES = {f"i{n}": ["odd", "big"][1 - n % 2 : 1 + (n > 5)] for n in range(10)}
LABELS = "clicked", "liked"
# At --dim 8, training grows the HSTU's rounding errors past what the layouts' test allows.
SMALL = "--objective rank --dim 16 --max-length 4 --batch-size 12"
SMALL += " --dropout 0.1 --user-dropout 0.3 --admission 2"


def impressions(count, *, seed=0, users=5, start=START):
    """In time order. Some share their second, and odd items are clicked more."""
    rng, rows, second = random.Random(seed), [], start
    for _ in range(count):
        second += rng.choice([0, 0, 70, 9000])
        item = rng.randrange(12)
        rows.append(
            {
                "user": f"u{rng.randrange(users)}",
                "item": f"i{item}",
                "time": second,
                "clicked": int(rng.random() < 0.15 + 0.7 * (item % 2)),
                "liked": rng.randrange(2),
                "price": rng.choice(["", 0, 3.5, 80]),
                "device": rng.choice(["phone", "tv", ""]),
                "tags": "|".join(rng.sample("abc", rng.randrange(3))),
            }
        )
    return rows


def written(rows, path):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0]])
        writer.writeheader()
        writer.writerows(rows)
    return path


def items_file(path):
    return written([{"item": i, "genre": "|".join(genres)} for i, genres in GENRES.items()], path)


def columns_of(rows):
    return {name: [str(row[name]) for row in rows] for name in rows[0]}


class Reference:
    """Reads the model's weights and rows, and nothing else of it. `log` has all events."""

    def __init__(self, model, log):
        self.config, self.weights, self.log = model.config, dict(model.named_parameters()), log
        self.tables = {each.name: each for each in model.modules() if isinstance(each, de.Table)}
        prices = torch.tensor([math.log1p(row["price"]) for row in log if row["price"] != ""])
        self._mean, self._deviation = prices.mean(), prices.std(correction=0)

    def dlrm(self, row):
        past, numbers = self._past(row), self._numbers(row)
        recent = past[-self.config.max_length :]
        numbers.append(math.log1p(len(past)) / 3 - 1)
        for label in LABELS:
            for events in (recent, recent[-5:]):
                hits = sum(each[label] for each in events)
                numbers.append(math.log((hits + 2) / (len(events) - hits + 2)))
        vectors = [self._mlp("bottom", torch.tensor(numbers), 2), *self._bags(row)]
        vectors += [
            self._bag("items", [e["item"] for e in recent if e["clicked"] == c]) for c in (1, 0)
        ]
        x = first = torch.cat(vectors)
        for layer in (f"interaction.layers.{n}" for n in range(self.config.cross_layers)):
            x = x + first * self._linear(f"{layer}.1", self._linear(f"{layer}.0", x))
        if not self.config.cross_layers:
            dots = [a @ b for at, a in enumerate(vectors) for b in vectors[:at]]
            x = torch.cat([vectors[0], torch.stack(dots)])
        return self._mlp("top", x, 3)

    def hstu(self, row):
        """An ordinary causal sequence, which ends with the candidate."""
        past, scale = self._past(row), self.config.dim**0.5
        while len(past) >= self.config.max_length:
            past = past[self.config.max_length // 2 :]
        outcomes = de.hash_keys([""]) << 16
        tokens = [
            self._bag("items", [each["item"]])
            + self._bag("categories", GENRES.get(each["item"], []))
            + self.tables["outcomes"].read(outcomes + each["clicked"] + 2 * each["liked"])[0]
            for each in past
        ]
        context = self._linear("context", torch.tensor([*self._numbers(row), 1.0]))
        tokens = [*(scale * each for each in tokens), scale * sum(self._bags(row)) + context]
        seconds = [each["time"] for each in (*past, row)]
        for name in (f"blocks.{block}" for block in range(self.config.blocks)):
            parts = [F.silu(self._linear(f"{name}.uvqk", _norm(x))).view(2, 4, -1) for x in tokens]
            for t, (u, _, q, _) in enumerate(each.unbind(1) for each in parts):
                attended, biases = 0, self.weights[f"{name}.gap_bias"]
                for s, (_, v, _, k) in enumerate(each.unbind(1) for each in parts[: t + 1]):
                    gap = int(2 * math.log2(1 + (seconds[t] - seconds[s]) / 60))
                    bias = biases[gap] + biases[TIME_BUCKETS + t - s]
                    attended += F.silu((q * k).sum(1, keepdim=True) + bias) * v
                gated = _norm(attended.flatten() / self.config.max_length) * u.flatten()
                tokens[t] = tokens[t] + self._linear(f"{name}.out", gated)
        return self._mlp("head", _norm(tokens[-1]), 2)

    def _past(self, row):
        return [e for e in self.log if e["user"] == row["user"] and e["time"] < row["time"]]

    def _numbers(self, row):
        if row["price"] == "":
            return [0.0, 1.0]
        return [float((math.log1p(row["price"]) - self._mean) / self._deviation), 0.0]

    def _bags(self, row):
        return [
            self._bag("items", [row["item"]]),
            self._bag("users", [row["user"]]),
            self._bag("column device", [row["device"]]),
            self._bag("column tags", [*filter(None, row["tags"].split("|"))]),
            self._bag("categories", GENRES.get(row["item"], [])),
        ]

    def _bag(self, table, ids):
        return self.tables[table].read(de.hash_keys(ids)).sum(0) / max(len(ids), 1)

    def _linear(self, name, x):
        return self.weights[f"{name}.weight"] @ x + self.weights.get(f"{name}.bias", 0)

    def _mlp(self, name, x, layers):
        for layer in range(layers):
            x = self._linear(f"{name}.{2 * layer}", x.relu() if layer else x)
        return x
