"""Every sharding under Megatron: the oracle, replicas that average, and stock checkpoints."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests.checkpoint.scenario import ODD_NAME, shares, whole_tables
from tests.mcore import cases, test_checkpoints, twin
from tests.mcore.cases import ITEMS, STEPS, TABLES, TAGS, TIED, Case, Feature, each
from tests.mcore.job import Job, error_of
from tests.mcore.test_checkpoints import Saving
from tests.mcore.test_precision import OVERFLOWS, tolerance
from tests.oracle import assert_rows_match

FEATURES = ITEMS, Feature("items", 1, bag=True), TAGS
HOSTS = de.TableRowWise(ranks_per_host=2)
TWO_D = de.RowWise(group_size=2)
SAMPLES_BY_RANK = {2: (10, 38), 3: (13, 0, 35), 4: (0, 1, 17, 30)}
FOUR, THREE = {"dp": 4, "tokens": (5, 40, 0, 48)}, {"dp": 3, "tokens": (64, 3, 30)}
TENSOR = {"dp": 2, "tp": 2, "tokens": (5, 90)}
STAGES = {"dp": 2, "pp": 2, "features": (*TIED, Feature("items", 1, bag=True))}


def sharded(items, tags, pooling="rows", shared_memory=False, **options):
    exchange = de.Exchange(pooling=pooling, shared_memory=shared_memory)
    pairs = {"items": items, "tags": tags}.items()
    tables = {name: {**TABLES[name], "sharding": how, "exchange": exchange} for name, how in pairs}
    return Case(**{"features": FEATURES, "tables": tables, **options})


class Reading(Job):
    """Its result has the whole tables, as this rank reads them."""

    def result(self):
        keys, rows = self.case.keys.sort().values, {}
        for name, table in self.tables.items():
            stored = keys[table.contains(keys).to(keys.device)]
            assert table.num_rows() == len(stored)
            rows[name] = stored, table.read(stored)
        return super().result()._replace(rows=rows)

    def update(self):
        for name, table in self.tables.items():
            on_owners = self.case.tables[name]["exchange"].pooling == "owner"
            assert bool(table._sharded.step.pending_bag_grads) == on_owners
        return super().update()


class Uneven(Reading):
    """Ranks have different numbers of samples in every step, and some microbatches have none."""

    def microbatches(self, step):
        case = self.case
        rank, sizes = (self.groups.dp.rank() + step) % case.dp, SAMPLES_BY_RANK[case.dp]
        mine = {name: t.split(sizes, 1)[rank] for name, t in case.batch(step).items()}
        return [
            {name: t.tensor_split(case.microbatches, 1)[i].contiguous() for name, t in mine.items()}
            for i in range(case.microbatches)
        ]


def train(case):
    return (Uneven if case.pp == 1 else Reading)(case).train()


def assert_matches(case, results, **options):
    """All ranks that have a table read the same bits, and those match the oracle."""
    read = {}
    for result in results:
        for name, rows in result.rows.items():
            torch.testing.assert_close(rows, read.setdefault(name, rows), rtol=0, atol=0)
    nothing = {name: (keys[:0], rows[:0]) for name, (keys, rows) in read.items()}
    firsts = range(0, case.ranks, case.ranks // case.pp)
    once = [r._replace(rows=read if i in firsts else nothing) for i, r in enumerate(results)]
    twin.assert_matches(case, once, **options)


@each(
    {
        "3_columns_table": sharded(de.ColumnWise(), de.TableWise(), **THREE),
        "3_replicated_rows": sharded(de.Replicated(), de.RowWise(), **THREE),
        "3_owner": sharded(de.RowWise(), de.TableRowWise(), "owner", **THREE),
        "columns_table": sharded(de.ColumnWise(parts=3), de.TableWise(rank=1), **FOUR),
        "replicated_hosts": sharded(de.Replicated(), HOSTS, **FOUR),
        "2d_rows": sharded(TWO_D, de.RowWise(), **FOUR),
        "2d_columns_table": sharded(
            de.ColumnWise(group_size=2), de.TableWise(group_size=2), **FOUR
        ),
        "owner_rows_hosts": sharded(de.RowWise(), HOSTS, "owner", **FOUR),
        "owner_2d_table": sharded(TWO_D, de.TableWise(), "owner", **FOUR),
        "tensor_owner": sharded(de.RowWise(), TWO_D, "owner", **TENSOR),
        "tensor_owner_table": sharded(de.TableWise(rank=1), de.TableWise(), "owner", **TENSOR),
        "tied_shared_memory": sharded(de.RowWise(), de.ColumnWise(), shared_memory=True, **STAGES),
        "tensor_owner_split": sharded(de.RowWise(), HOSTS, "owner", **TENSOR, tp_input="split"),
        "tensor_replicated_columns": sharded(de.Replicated(), de.ColumnWise(), **TENSOR),
        "tensor_replicated_split": sharded(de.Replicated(), TWO_D, **TENSOR, tp_input="split"),
        "tied_replicated": sharded(de.Replicated(), de.ColumnWise(), **STAGES, tokens=(5, 90)),
        "tied_table": sharded(de.TableWise(), de.TableWise(), **STAGES),
        "tied_columns": sharded(de.ColumnWise(), de.Replicated(), **STAGES),
    }
)
def test_shardings_reach_the_oracle(megatron, case):
    assert_matches(case, megatron(case.ranks).run(train, case))


def simulate(case):
    """One dense model, and for each replica its own oracle tables. Also each step's rows."""
    sharding = case.tables["items"]["sharding"]
    count, sync = case.dp * case.tp // sharding.group_size, sharding.sync
    replicas = [{name: twin._Table(case, name) for name in case.tables} for _ in range(count)]
    tables = [table for replica in replicas for table in replica.values()]
    weights = {name: w.requires_grad_() for name, w in case.first_weights().items()}
    groups = [{"params": [w for w in weights.values() if w.dim() == dims]} for dims in (2, 1)]
    dense = torch.optim.AdamW(groups, betas=cases.BETAS, eps=cases.EPS, weight_decay=0.0)
    expected, history, taken, pending = twin.Expected([], [], [], weights, {}), [], 0, False
    for step in range(STEPS):
        expected.losses.append(backward(case, step, weights, replicas))
        squares = sum(w.grad.square().sum() for w in weights.values())
        squares += sum(table.oracle.weight.grad.square().sum() for table in tables) / count
        expected.norms.append(norm := math.sqrt(squares))
        assert norm > 1.5 * cases.CLIP, "the clip must bite"
        if pending:
            average(replicas)
        pending = False
        if step not in case.skipped_steps:
            for w in [*weights.values(), *(table.oracle.weight for table in tables)]:
                w.grad *= cases.CLIP / (norm + 1e-6)
            progress = taken / cases.DECAY_STEPS
            lr = cases.LR + progress * (cases.MIN_LR - cases.LR)
            decay = cases.START_DECAY + progress * (cases.END_DECAY - cases.START_DECAY)
            dense.param_groups[0].update(lr=lr, weight_decay=decay)
            dense.param_groups[1].update(lr=lr)
            dense.step()
            for table in tables:
                table.step(lr, decay)
            taken += 1
            pending = taken % sync.every == 0
            if pending and not sync.asynchronous:
                average(replicas)
        for trained in (dense, *(table.oracle for table in tables)):
            trained.zero_grad()
        history.append([{name: t.oracle.rows() for name, t in r.items()} for r in replicas])
    average(replicas)
    expected.rows.update({name: table.oracle.rows() for name, table in replicas[0].items()})
    return expected, history


def backward(case, step, weights, replicas):
    """A replica's tables get the gradient of the mean loss of its own part of the batch."""
    batch, scale, total = case.batch(step), case.dp * case.loss_scales[step], 0.0
    pieces = cases.split(batch, case.dp * case.microbatches, 1)
    for index, piece in enumerate(pieces):
        oracles = {n: t.oracle for n, t in replicas[index * len(replicas) // len(pieces)].items()}
        cast = {name: w.to(case.dtype) for name, w in weights.items()}
        loss = twin.token_losses(case, cast, oracles, piece).sum() / batch["mask"].sum()
        (loss * scale).backward()
        total += loss.item()
    for w in weights.values():
        w.grad /= scale
    for table in (table for replica in replicas for table in replica.values()):
        table.oracle.weight.grad *= len(replicas) / scale
    return total


@torch.no_grad()
def average(replicas):
    for name in replicas[0]:
        oracles = [replica[name].oracle for replica in replicas]
        states = [(o.weight, *o.optimizer.state[o.weight].values()) for o in oracles]
        for copies in (copies for copies in zip(*states, strict=True) if copies[0].dim() == 2):
            mean = torch.stack(copies).mean(0)
            for copy in copies:
                copy.copy_(mean)
        stored = torch.stack([oracle.stored for oracle in oracles]).any(0)
        for oracle in oracles:
            oracle.stored = stored.clone()


def train_apart(case):
    """The last rank's table gradient overflows in the case's skipped steps."""
    job, history = Reading(case), []
    if case.skipped_steps and dist.get_rank() == case.ranks - 1:
        job.scale_table_gradient(lambda: math.inf if len(job.steps) in case.skipped_steps else 1.0)
    for _ in range(STEPS):
        job.step()
        history.append(job.result().rows)
    for table in job.tables.values():
        table.sync()
    return job.result(), history


LATE, RARELY = de.Average(asynchronous=True), de.Average(2)


@each(
    {
        "tensor": sharded(
            de.RowWise(group_size=2, sync=RARELY),
            de.ColumnWise(group_size=2, sync=RARELY),
            dp=2,
            tp=2,
        ),
        "tied": sharded(de.Replicated(sync=LATE), de.Replicated(sync=LATE), **STAGES),
        "overflow": sharded(*[de.RowWise(group_size=2, sync=LATE)] * 2, dp=4, **OVERFLOWS),
    }
)
def test_averaging_matches_a_simulation(megatron, case):
    results, histories = zip(*megatron(4).run(train_apart, case), strict=True)
    expected, rows = simulate(case)
    limit = 1e-5 if case.dtype == torch.float32 else tolerance(case)
    assert_matches(case, results, expected=expected, tolerance=limit)
    for rank, history in enumerate(histories):
        replica = rank % (case.dp * case.tp) // case.tables["items"]["sharding"].group_size
        for ours, theirs in zip(history, rows, strict=True):
            for name in ours:
                assert_rows_match(ours[name], theirs[replica][name], limit)


def order_of_events(case):
    job, events = Job(case), []

    def reduce(tensors, group):
        events.append("start")
        works = [dist.all_reduce(t.div_(2), group=group, async_op=True) for t in tensors]
        return SimpleNamespace(wait=lambda: ([w.wait() for w in works], events.append("wait")))

    def after_forward(module, args, output):
        events.append("forward")
        output.register_hook(lambda _: events.append("backward"))

    for table in job.tables.values():
        table.set_all_reduce_hook(reduce)
    job.modules[0].register_forward_hook(after_forward)
    job.step()
    job.gradients(1)
    return events[events.index("start") :]


def test_the_wait_comes_between_the_next_forward_and_its_backward(megatron):
    case = sharded(de.Replicated(sync=LATE), de.Replicated(sync=LATE), **STAGES)
    first, _, last, _ = megatron(4).run(order_of_events, case)
    assert first == ["start", "forward", "wait", "forward", "backward", "backward"]
    assert last == ["start", "forward", "wait", "backward", "forward", "backward"]


def test_a_replica_that_averages_must_not_split_a_tensor_parallel_group(megatron):
    case = sharded(de.Replicated(sync=RARELY), de.RowWise(), **TENSOR)
    for message in megatron(4).run(error_of, Job, case):
        assert "table 'items'" in message and "group_size must be a multiple of 2" in message


def saved_as(items, tags, **layout):
    options = {"optimizer": de.RowWiseAdagrad(), "storage": de.Storage(dtype=torch.bfloat16)}
    tables = {"items": {**test_checkpoints.BOUNDS, "sharding": items}}
    tables[ODD_NAME] = {**options, "sharding": tags}
    return test_checkpoints.case_of(tables=tables, **layout)


def convert(case, route, source, target):
    job = Saving(case)
    job = job.run(3) if source is None else job.load(route, source)
    if target is not None:
        job.save(route, target)
    return shares(job.modules)


@pytest.mark.parametrize("route", ["stock", "streaming"])
def test_checkpoints_pass_from_sharding_to_sharding(megatron, tmp_path, route):
    chain = [
        saved_as(de.Replicated(sync=RARELY), de.ColumnWise(parts=2), dp=3),
        saved_as(de.ColumnWise(), de.TableWise(), dp=3),
        saved_as(de.TableRowWise(ranks_per_host=1), de.Replicated(), dp=2, pp=2),
    ]
    paths = itertools.pairwise([None, tmp_path / "first", tmp_path / "second", None])
    saved, *loaded = (
        whole_tables(megatron(case.ranks).run(convert, case, route, *pair))
        for case, pair in zip(chain, paths, strict=True)
    )
    assert len(saved["items", "rows"]) == 150 and saved["items", "candidates"]
    assert loaded == [saved] * len(loaded)


def stop_and_resume(case, path):
    job = Saving(case).run(2)
    job.save("stock", path)
    resumed = Saving(case).load("stock", path).skip(2)
    return [shares(each.run(2).modules) for each in (job, resumed)]


def test_column_wise_tables_resume_with_the_same_bits(megatron, tmp_path):
    case = saved_as(de.ColumnWise(), de.ColumnWise(), dp=3)
    unbroken, resumed = zip(*megatron(3).run(stop_and_resume, case, tmp_path), strict=True)
    assert whole_tables(resumed) == whole_tables(unbroken)
