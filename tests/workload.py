"""A small recommender that uses every kind of lookup, trained by the package and by the oracle."""

import contextlib
import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

import megatron_dynemb as de
from tests.oracle import OracleTable, assert_rows_match, merge_rows, stored_rows

STEPS, SAMPLES, MAX_NORM, PADDING = 5, 24, 0.05, -2
EDGE_KEYS = [0, -1, PADDING, -(2**63), 2**63 - 1]
KEYS = torch.tensor(EDGE_KEYS + [key * 0x1234_5678_9ABC + 7 for key in range(-40, 40)])
DIMS = {"items": 16, "tags": 5}
FEATURES = 16 + 16 + 5 + 5
RULES = {
    "SGD": {"lr": 2.0, "weight_decay": 0.01},
    "Adam": {"lr": 0.05, "weight_decay": 0.1, "betas": (0.8, 0.95)},
    "Adagrad": {"lr": 0.1, "weight_decay": 0.01, "initial_accumulator_value": 1e-4},
    "RowWiseAdagrad": {"lr": 0.1, "weight_decay": 0.01, "initial_accumulator_value": 1e-5},
}


def rank_and_world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def batch(step, part=0, parts=1, uneven=False):
    """Part of the step's global batch: the features, and a target for each sample.

    Uneven parts grow from no samples at all.
    """
    generator = torch.Generator().manual_seed(step)

    def draw(*shape):  # skewed, so that some keys repeat and some never appear
        return KEYS[(torch.rand(shape, generator=generator) ** 3 * len(KEYS)).long()]

    power = 3 if uneven else 1
    mine = slice(*(SAMPLES * edge**power // parts**power for edge in (part, part + 1)))

    def bags(weighted=False):
        used = (torch.arange(4) < torch.randint(5, (SAMPLES, 1), generator=generator))[mine]
        offsets = torch.cat([torch.zeros(1, dtype=torch.int64), used.sum(1).cumsum(0)])
        weights = torch.rand(SAMPLES, 4, generator=generator)[mine][used] if weighted else None
        return de.Jagged(draw(SAMPLES, 4)[mine][used], offsets, weights)

    features = {"last": draw(SAMPLES)[mine], "mean": bags(), "sum": bags(True), "max": bags()}
    return features, torch.randn(SAMPLES, generator=generator)[mine]


def make_tables(rule="Adam", exchange=None, shardings=None):
    options = {"init": de.Normal(std=0.5), "optimizer": getattr(de, rule)(**RULES[rule])}
    options["exchange"] = exchange or de.Exchange()
    pairs = zip(DIMS.items(), shardings or [de.RowWise()] * 2, strict=True)
    return {name: de.Table(name, dim, sharding=how, **options) for (name, dim), how in pairs}


def make_head():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(head, outputs, target):
    return (head(torch.cat(list(outputs), 1))[:, 0] - target).square().sum() / SAMPLES


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.sparse = de.EmbeddingCollection(
            {
                "last": de.Embedding(tables["items"], padding_idx=PADDING),
                "mean": de.EmbeddingBag(tables["items"], mode="mean"),
                "sum": de.EmbeddingBag(tables["tags"], mode="sum"),
                "max": de.EmbeddingBag(tables["tags"], mode="max", padding_idx=PADDING),
            }
        )
        self.head = make_head()

    def forward(self, features, target):
        return loss_of(self.head, self.sparse(features).values(), target)


@dataclass
class Result:
    losses: list
    norms: list
    dense: dict
    rows: dict
    stats: dict | None = None
    whole: bool = False
    """`rows` are all that this rank reads, not those that it stores."""


def train(
    rule="Adam",
    microbatches=1,
    *,
    exchange=None,
    schedule=None,
    compiled=False,
    shardings=None,
    uneven=False,
):
    """This rank's part of the training. `schedule` runs the forwards and backwards of a step."""
    rank, world = rank_and_world()
    tables = make_tables(rule, exchange, shardings)
    model = Model(tables)
    wrapped = nn.parallel.DistributedDataParallel(model) if world > 1 else model
    run = torch.compile(wrapped, backend="aot_eager") if compiled else wrapped
    optimizers = de.EmbeddingOptimizer(wrapped), torch.optim.SGD(model.parameters(), lr=0.5)
    result = Result([], [], model.head.state_dict(), {})

    def batches(step):
        parts = world * microbatches
        return [batch(step, rank * microbatches + i, parts, uneven) for i in range(microbatches)]

    def forward(features, target, last):
        with contextlib.nullcontext() if last or world == 1 else wrapped.no_sync():
            loss = run(features, target) * world
        result.losses[-1] += loss.item() / world
        return loss

    for step in range(STEPS):
        result.losses.append(0.0)
        (schedule or one_by_one)(model, forward, batches(step), batches(step + 1))
        de.finalize_embedding_grads(wrapped)
        result.norms.append(optimizers[0].clip_grad_norm_(MAX_NORM, model.parameters()).item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    result.whole = shardings is not None
    rows_of = whole_rows if result.whole else stored_rows
    result.rows = {name: rows_of(table) for name, table in tables.items()}
    result.stats = {name: table.stats() for name, table in tables.items()}
    return result


def whole_rows(table):
    keys = KEYS[table.contains(KEYS)].sort().values
    assert table.num_rows() == len(keys)
    return keys, table.read(keys)


def one_by_one(model, forward, batches, next_batches):
    for i, microbatch in enumerate(batches):
        forward(*microbatch, i + 1 == len(batches)).backward()


def all_forwards_first(model, forward, batches, next_batches):
    """As in a pipeline, graphs are live while later lookups run."""
    losses = [forward(*microbatch, False) for microbatch in batches[:-1]]
    for loss in losses:
        loss.backward()
    forward(*batches[-1], True).backward()


def look_ahead(model, forward, batches, next_batches):
    for i, microbatch in enumerate(batches):
        last = i + 1 == len(batches)
        model.sparse.prefetch((next_batches[0] if last else batches[i + 1])[0], next_step=last)
        forward(*microbatch, last).backward()


def finalize_every_microbatch(model, forward, batches, next_batches):
    for i, microbatch in enumerate(batches):
        forward(*microbatch, i + 1 == len(batches)).backward()
        de.finalize_embedding_grads(model)


@functools.cache
def expected(rule="Adam", scale=1.0):
    """What the oracle gets from the same batches, whole. `scale` multiplies table gradients."""
    first = make_tables(rule)
    items, tags = tables = [
        OracleTable(KEYS, first[name].read(KEYS), rule, **RULES[rule]) for name in DIMS
    ]
    head = make_head()
    dense = torch.optim.SGD(head.parameters(), lr=0.5)
    result = Result([], [], head.state_dict(), {})
    for step in range(STEPS):
        features, target = batch(step)
        mean, total, most = (features[name] for name in ("mean", "sum", "max"))
        outputs = [
            items.embed(features["last"], PADDING),
            items.bag(mean.values, mean.offsets[:-1], mode="mean"),
            tags.bag(
                total.values, total.offsets[:-1], mode="sum", per_sample_weights=total.weights
            ),
            tags.bag(most.values, most.offsets[:-1], mode="max", padding_idx=PADDING),
        ]
        loss = loss_of(head, outputs, target)
        loss.backward()
        for table in tables:
            table.weight.grad *= scale
        everything = [*head.parameters(), items.weight, tags.weight]
        result.losses.append(loss.item())
        result.norms.append(nn.utils.clip_grad_norm_(everything, MAX_NORM).item())
        for optimizer in (dense, *tables):
            optimizer.step()
            optimizer.zero_grad()
    assert min(result.norms) > 2 * MAX_NORM, "the clip must bite"
    result.rows = {name: table.rows() for name, table in zip(DIMS, tables, strict=True)}
    return result


def assert_matches(results, oracle, tolerance=1e-5):
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance / 10)
    close(torch.tensor([r.losses for r in results]).sum(0), torch.tensor(oracle.losses))
    for result in results:
        close(result.norms, oracle.norms)
        close(result.dense, oracle.dense)
    for name, rows in oracle.rows.items():
        parts = [result.rows[name] for result in results]
        if results[0].whole:
            torch.testing.assert_close(parts, parts[:1] * len(parts), rtol=0, atol=0)
        assert_rows_match(parts[0] if results[0].whole else merge_rows(parts), rows, tolerance)


def assert_same_bits(results, others):
    for result, other in zip(results, others, strict=True):
        torch.testing.assert_close(result.rows, other.rows, rtol=0, atol=0)
