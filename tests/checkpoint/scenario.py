"""A model with every kind of thing that a checkpoint must keep, and ways to compare two of them."""

import torch
from torch import nn

import megatron_dynemb as de
from tests.workload import rank_and_world

EDGES = torch.tensor([0, -1, -(2**63), 2**63 - 1])
ODD_NAME = "../ta/gs é"


class Model(nn.Module):
    def __init__(self, *, seed=0, dim=4, **items):
        super().__init__()
        torch.manual_seed(seed)
        bounds = {
            "capacity": 60,
            "eviction": de.LFU(),
            "admission": de.MinFrequency(2, counters=50),
        }
        self.items = de.Table("items", dim, **bounds | items)
        storage, rule = de.Storage(dtype=torch.bfloat16), de.RowWiseAdagrad(lr=0.1)
        self.tags = de.Table(ODD_NAME, 3, eviction=de.TTL(3), storage=storage, optimizer=rule)
        shared = {"a": de.Embedding(self.items), "b": de.EmbeddingBag(self.items)}
        self.lookups = nn.ModuleDict({**shared, "tags": de.Embedding(self.tags)})
        self.head = nn.Linear(2 * dim + 3, 1)

    def forward(self, ids):
        rows = self.lookups.a(ids[:, 0]), self.lookups.b(ids), self.lookups.tags(ids[:, 1])
        return (self.head(torch.cat(rows, 1)) - 1).square().mean()


class Run:
    """Data-parallel training with schedulers, from the first step or from a checkpoint."""

    def __init__(self, **options):
        self.model = Model(**options)
        alone = rank_and_world()[1] == 1
        self.wrapped = self.model if alone else nn.parallel.DistributedDataParallel(self.model)
        self.sparse = de.EmbeddingOptimizer(self.wrapped, lr=0.05)
        self.dense = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.trainers = [
            self.sparse,
            self.dense,
            torch.optim.lr_scheduler.ExponentialLR(self.sparse, 0.8),
            torch.optim.lr_scheduler.MultiStepLR(self.dense, [2, 6]),
        ]

    def train(self, begin, end):
        rank, world = rank_and_world()
        for step in range(begin, end):
            ids = torch.randint(150, (48, 3), generator=torch.Generator().manual_seed(step))
            ids = ids * 0x1234_5678_9ABC
            ids[:4, 0] = ids[4:8, 0] = EDGES
            self.wrapped(ids[rank::world]).backward()
            for trainer in self.trainers:
                trainer.step()
            self.wrapped.zero_grad()
        return self

    def track_changes(self):
        """What an export does to a table."""
        table = self.model.items._sharded
        table.shard.track_changes().next_generation()
        table.exports.append({"token": "first", "generation": [1]})
        return self

    def snapshot(self):
        return {**snapshot(self.model), "dense": clone(self.model.head.state_dict())}


def clone(state):
    return {key: value.clone() for key, value in state.items()}


def snapshot(model):
    """This rank's part of every table, read straight from the store."""
    tables = {m.name: m._sharded for m in model.modules() if isinstance(m, de.Table)}
    found = {}
    for name, table in tables.items():
        shard, changes = table.shard, table.shard.changes
        found[name, "rows"] = shard.take(range(len(shard)))
        if table.admission_counts is not None:
            found[name, "candidates"] = table.admission_counts.take(
                range(len(table.admission_counts))
            )
        if changes is not None:
            found[name, "deleted"] = dict(zip(("keys", "when"), changes.deleted(), strict=True))
        generation = changes and changes.generation
        found[name, "facts"] = repr((table.optimizer.steps, table.clock, generation, table.exports))
        found[name, "inserts"] = table.counters.inserts
    return found


def merged(snapshots):
    """The whole job's, in a form that `==` compares and that no layout shows in."""
    whole = {}
    for key, first in snapshots[0].items():
        if key == "dense":
            whole[key] = {name: value.tolist() for name, value in first.items()}
        elif key[1] == "inserts":
            whole[key] = sum(each[key] for each in snapshots)
        elif key[1] == "facts":
            (whole[key],) = {each[key] for each in snapshots}
        else:
            names = sorted(first)
            columns = (
                torch.cat([each[key][name] for each in snapshots]).tolist() for name in names
            )
            records = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
            whole[key] = sorted(records, key=lambda record: (record["keys"], record.get("when")))
    return whole


def without_optimizer(whole):
    """What must survive a load of the model alone."""
    kept = {key: value for key, value in whole.items() if key[1] != "facts"}
    for key in [key for key in kept if key[1] == "rows"]:
        kept[key] = [{n: v for n, v in record.items() if n != "state"} for record in kept[key]]
    return kept


def shares(model):
    """For each table, this rank's snapshot of it, and its place. The model may be a list."""
    modules = nn.ModuleList(model) if isinstance(model, list) else model
    tables = {m.name: m for m in modules.modules() if isinstance(m, de.Table)}
    found = {}
    for name, table in tables.items():
        place, rule = table._sharded.placement, table._sharded.optimizer.rule
        found[name] = place.replica_id, (place.shard_ranks, rule), snapshot(table)
    return found


def whole_tables(ranks_shares):
    """As `merged`, under any sharding. All copies of a table must be equal."""
    whole = {}
    for name in {name for each in ranks_shares for name in each}:
        held = [each[name] for each in ranks_shares if name in each]
        for copy in {copy for copy, _, _ in held}:
            (spread, rule), group = held[0][1], [found for at, _, found in held if at == copy]
            inserts = sum(found[name, "inserts"] for found in group)
            if spread.by_columns:
                group = _side_by_side(name, group, spread.holders, rule)
            for key, value in {**merged(group), (name, "inserts"): inserts}.items():
                assert whole.setdefault(key, value) == value, key
    return whole


def _side_by_side(name, group, holders, rule):
    """The snapshots of a column-wise table, as if its first part had every column."""
    parts = [group[rank] for rank in holders]
    assert not any(len(g[name, "rows"]["keys"]) for r, g in enumerate(group) if r not in holders)
    fields = [dict(part[name, "rows"]) for part in parts]
    rows = {}
    if count := {de.Adam: 2, de.Adagrad: 1}.get(type(rule)):
        moments = zip(*(each.pop("state").chunk(count, 1) for each in fields), strict=True)
        rows["state"] = torch.cat([piece for moment in moments for piece in moment], 1)
    rows["weights"] = torch.cat([each.pop("weights") for each in fields], 1)
    common = [{**part, (name, "rows"): rest} for part, rest in zip(parts, fields, strict=True)]
    first, *others = (merged([{**each, (name, "inserts"): 0}]) for each in common)
    assert all(other == first for other in others)
    assert all(each["keys"].equal(fields[0]["keys"]) for each in fields)
    return [{**parts[0], (name, "rows"): fields[0] | rows}]
