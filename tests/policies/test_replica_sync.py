"""Replicas that step alone, against a plain simulation: one dense oracle table for each."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests import workload
from tests.oracle import OracleTable, assert_rows_match
from tests.policies.test_same_keys_survive import KEYS as MANY_KEYS
from tests.policies.test_same_keys_survive import POLICIES, history
from tests.probes import error_of, first_column, ids, traffic, zero_table
from tests.workload import KEYS, RULES

STEPS, DIM, MAX_NORM, SKIPPED = 7, 6, 0.1, 4


def loss(look_up, step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    keys = KEYS[torch.randint(len(KEYS), (3 + 2 * rank,), generator=generator)]
    return (look_up(keys) - torch.randn(len(keys), DIM, generator=generator)).square().mean()


def make_table(rule, sharding):
    optimizer = getattr(de, rule)(**RULES[rule])
    return de.Table("t", DIM, init=de.Normal(std=1), optimizer=optimizer, sharding=sharding)


def _train(rule, sharding):
    table = make_table(rule, sharding)
    embedding = de.Embedding(table)
    optimizer, losses, norms, rows = de.EmbeddingOptimizer(embedding), [], [], []
    for step in range(STEPS):
        value = loss(embedding, step, dist.get_rank())
        value.backward()
        losses.append(value.item())
        norms.append(optimizer.clip_grad_norm_(MAX_NORM).item())
        optimizer.zero_grad() if step == SKIPPED else optimizer.step()
        rows.append(workload.whole_rows(table))
    table.sync()
    return losses, norms, rows, workload.whole_rows(table)


class Simulation:
    def __init__(self, rule, replicas):
        first = make_table(rule, de.RowWise()).read(KEYS)
        self.tables = [OracleTable(KEYS, first, rule, **RULES[rule]) for _ in range(replicas)]

    @torch.no_grad()
    def average(self):
        """Of whole tables: rows that no replica has changed are equal already."""
        states = [{"w": t.weight, **t.optimizer.state[t.weight]} for t in self.tables]
        for name in (name for name, tensor in states[0].items() if tensor.dim() == 2):
            mean = torch.stack([state[name] for state in states]).mean(0)
            for state in states:
                state[name].copy_(mean)
        for table in self.tables:
            table.stored = torch.stack([each.stored for each in self.tables]).any(0)

    def run(self, group_size, sync):
        losses, norms, rows, taken, pending = [], [], [], 0, False
        for step in range(STEPS):
            ranks = range(group_size * len(self.tables))
            values = [loss(self.tables[r // group_size].embed, step, r) for r in ranks]
            (sum(values) / group_size).backward()
            losses.append([value.item() for value in values])
            norms.append(
                torch.stack([t.weight.grad.square().sum() for t in self.tables]).mean().sqrt()
            )
            assert norms[-1] > 2 * MAX_NORM
            if step != SKIPPED:
                if pending:
                    self.average()
                for table in self.tables:
                    table.weight.grad *= MAX_NORM / (norms[-1] + 1e-6)
                    table.step()
                taken += 1
                pending = taken % sync.every == 0
                if pending and not sync.asynchronous:
                    self.average()
            for table in self.tables:
                table.zero_grad()
            rows.append([table.rows() for table in self.tables])
        self.average()
        return losses, [float(norm) for norm in norms], rows, self.tables[0].rows()


@pytest.mark.parametrize(
    "sync", [de.Average(), de.Average(4), de.Average(2, asynchronous=True)], ids=str
)
@pytest.mark.parametrize(
    ("world", "rule", "kind"),
    [(4, "Adam", de.RowWise), (4, "RowWiseAdagrad", de.ColumnWise), (3, "Adagrad", de.Replicated)],
)
def test_averaging_matches_the_simulation(ranks, world, rule, kind, sync):
    sharding = kind(sync=sync) if kind is de.Replicated else kind(group_size=2, sync=sync)
    size = sharding.group_size
    results = ranks(world).run(_train, rule, sharding)
    losses, norms, rows, final = Simulation(rule, world // size).run(size, sync)
    for rank, result in enumerate(results):
        assert result[0] == pytest.approx([step[rank] for step in losses], rel=1e-5)
        assert result[1] == pytest.approx(norms, rel=1e-5)
        for ours, theirs in zip(result[2], rows, strict=True):
            assert_rows_match(ours, theirs[rank // size])
        assert_rows_match(result[3], final)
        torch.testing.assert_close(result[3], results[0][3], rtol=0, atol=0)


def _bounded(policy, asynchronous):
    sharding = de.RowWise(group_size=2, sync=de.Average(3, asynchronous=asynchronous))
    storage = de.Storage(dtype=torch.bfloat16)
    table = de.Table("t", 2, sharding=sharding, storage=storage, **POLICIES[policy])
    embedding, part = de.Embedding(table), slice(dist.get_rank(), None, 4)
    optimizer = de.EmbeddingOptimizer(embedding)
    for keys, scores, _, _ in history(policy):
        embedding(
            ids(*keys[part]), scores=None if scores is None else ids(*scores[part])
        ).sum().backward()
        optimizer.step()
    table.sync()
    shards = [
        shard
        for shard in (table._sharded.shard, table._sharded.admission_counts)
        if shard is not None
    ]
    records = [shard.take(range(len(shard))) for shard in shards]
    records = [{name: r[name][r["keys"].argsort()] for name in r} for r in records]
    keys = ids(*MANY_KEYS)
    return records, table.num_rows(), table.stats().evictions, table.scores(keys).max().item()


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("policy", ["LRU", "TTL by timestamps", "LFU, admitted"])
def test_bounded_replicas_hold_the_same_keys_and_bits_after_a_sync(ranks, policy, asynchronous):
    results = ranks(4).run(_bounded, policy, asynchronous)
    torch.testing.assert_close(results[0][0], results[2][0], rtol=0, atol=0)
    torch.testing.assert_close(results[1][0], results[3][0], rtol=0, atol=0)
    _, rows, evictions, highest = results[0]
    assert 0 < rows <= POLICIES[policy]["capacity"] and evictions > 0
    if policy == "LFU, admitted":  # key 0 is used most, on all replicas
        assert highest == sum(keys.count(0) for keys, *_ in history(policy))


def _counts_add_up():
    table, embedding, optimizer = zero_table(
        admission=de.MinFrequency(3), sharding=de.Replicated(sync=de.Average())
    )
    stored = []
    for _ in range(2):
        embedding(ids(1)).sum().backward()
        optimizer.step()
        stored.append(table.num_rows())
    return stored


def test_admission_counts_the_uses_of_all_replicas(ranks):
    assert ranks(2).run(_counts_add_up) == [[0, 1]] * 2


def _many_steps_between_syncs():
    options = {"eviction": de.LFU(), "sharding": de.Replicated(sync=de.Average(20))}
    tables = [de.Table(name, 1, **options) for name in "ab"]
    collection = de.EmbeddingCollection({table.name: de.Embedding(table) for table in tables})
    optimizer, longest = de.EmbeddingOptimizer(collection), 0
    for step in range(20):
        outputs = collection({"a": ids(0, 1 + step % 2), "b": ids(0, 0, 1 + dist.get_rank())})
        sum(output.sum() for output in outputs.values()).backward()
        optimizer.step()
        longest = max(longest, len(tables[0]._sharded.replica.logs))
    return longest, [table.scores(ids(0, 1, 2)).tolist() for table in tables]


def test_a_long_log_of_dirty_keys_is_merged_and_keeps_every_use(ranks):
    assert ranks(2).run(_many_steps_between_syncs) == [(8, [[40, 20, 20], [80, 20, 20]])] * 2


def _small_changes():
    options = {
        "storage": de.Storage(dtype=torch.bfloat16),
        "sharding": de.Replicated(sync=de.Average()),
    }
    table, embedding, optimizer = zero_table(4000, **options)
    table.write(ids(1), torch.ones(1, 4000))
    (embedding(ids(1)).sum() * -(2**-7) * (dist.get_rank() == 0)).backward()  # one spacing
    optimizer.step()
    return (table.read(ids(1)) != 1).float().mean().item()


def test_one_replicas_smallest_change_survives_on_average(ranks):
    assert ranks(4).run(_small_changes) == [pytest.approx(0.25, abs=0.03)] * 4  # 4 sigma


def _rounded_averages(sharding, first=0):
    """Half of the ranks raise the rows from `first` on by one spacing."""
    storage = de.Storage(dtype=torch.bfloat16)
    table, embedding, optimizer = zero_table(50, storage=storage, sharding=sharding)
    keys = ids(*range(20))
    table.write(keys, torch.ones(20, 50))
    (embedding(keys[first:]).sum() * -(2**-7) * (dist.get_rank() < 2)).backward()
    optimizer.step()
    return table.read(keys[10:])


def test_the_rounding_of_a_key_depends_on_no_other_key_and_no_placement(ranks):
    by_rows, whole = (de.RowWise(group_size=n, sync=de.Average()) for n in (2, 1))
    (expected, *_) = ranks(4).run(_rounded_averages, whole)
    assert 0.4 < (expected != 1).float().mean() < 0.6
    for rows in ranks(4).run(_rounded_averages, by_rows, first=10):
        assert rows.equal(expected)


class Model(torch.nn.Module):
    def __init__(self, events, hook):
        super().__init__()
        sharding = de.Replicated(sync=de.Average(asynchronous=True, hook=hook))
        options = {"init": de.Constant(), "sharding": sharding, "optimizer": de.Adagrad(lr=1)}
        self.events = events
        self.a = de.Embedding(de.Table("a", 1, **options))
        self.b = de.Embedding(de.Table("b", 2, storage=de.Storage(dtype=torch.half), **options))

    def forward(self, keys):
        total = self.a(keys).sum() + self.b(keys).sum()
        total.register_hook(lambda _: self.events.append("backward"))
        self.events.append(f"forward {total.item()}")
        return total


def _order():
    events = []

    def hook(tensors, group):
        events.append(f"start {[tuple(t.shape) for t in tensors]} on {group.size()}")
        works = [dist.all_reduce(t.div_(2), group=group, async_op=True) for t in tensors]
        return [mock.Mock(wait=lambda w=w: (w.wait(), events.append("wait"))) for w in works]

    model = Model(events, hook=lambda *_: events.append("overridden"))
    optimizer, key = de.EmbeddingOptimizer(model), ids(dist.get_rank())
    for module in (model.a, model.b):
        module.table.set_all_reduce_hook(hook)
    model(key).backward()
    optimizer.step()
    for _ in range(2):
        model(key).backward()
    optimizer.zero_grad()
    optimizer.step()
    return events, first_column(model.b.table, 0, 1)


def test_the_order_is_start_forward_wait_backward(ranks):
    start = "start [(2, 1), (2, 1), (2, 2), (2, 2)] on 2"  # weights and state of both tables
    own = "forward -3.0"
    for events, rows in ranks(2).run(_order):
        assert events[:-1] == [
            "forward 0.0",
            "backward",
            start,
            own,
            *["wait"] * 4,
            "backward",
            own,
            "backward",
        ]
        assert rows == [-0.5, -0.5]


def _changed_rows_only():
    table, embedding, optimizer = zero_table(8, sharding=de.Replicated(sync=de.Average(2)))
    table.write(torch.arange(1000), torch.ones(1000, 8))
    sizes, steps = [], []
    table.set_all_reduce_hook(lambda tensors, group: sizes.extend(len(t) for t in tensors))
    for step in range(2):
        embedding(ids(step, 10 + dist.get_rank())).sum().backward()
        with traffic() as calls:
            optimizer.step()
        steps.append({call.kind for call in calls})
        if step == 0:
            assert "call table.sync()" in error_of(embedding.state_dict)
    return sizes, steps[0]


def test_only_changed_rows_are_sent_and_only_when_a_sync_is_due(ranks):
    assert ranks(2).run(_changed_rows_only) == [([4], {"handshake"})] * 2


def test_averaging_options_are_refused_without_averaging():
    table = de.Table("t", 1, sharding=de.RowWise(group_size=2))
    assert "'t': set_all_reduce_hook needs" in error_of(table.set_all_reduce_hook, print)
    assert "'t': sync needs" in error_of(table.sync)
    alone = de.RowWise(sync=de.Average(asynchronous=True))
    assert "'t': RowWise.sync needs a group_size" in error_of(de.Table, "t", 1, sharding=alone)
