"""What one sharding saves, exports or copies, any other reads."""

import contextlib
import copy
import resource
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import megatron_dynemb as de
from megatron_dynemb.checkpoint import Checkpoint, writer
from tests.checkpoint.scenario import EDGES, shares, whole_tables, without_optimizer
from tests.checkpoint.served import assert_same
from tests.probes import error_of
from tests.workload import rank_and_world

DIM, CAPACITY = 7, 40
KEYS = torch.cat([EDGES, torch.arange(1, 100) * 0x1234_5678_9ABC])
COLUMNS, TWO_PARTS = de.ColumnWise(), de.ColumnWise(parts=2)
EVERY = [
    de.RowWise(),
    de.TableWise(),
    de.TableRowWise(ranks_per_host=2),
    COLUMNS,
    de.Replicated(),
    de.RowWise(group_size=2),
    de.ColumnWise(group_size=2),
]
UNLIKE_ROWS = [COLUMNS, TWO_PARTS, de.TableWise(), de.Replicated()]
VARIANTS = {
    "Adam": {},
    "row-wise Adagrad": {"optimizer": de.RowWiseAdagrad()},
    "bf16": {"optimizer": de.Adagrad(), "storage": de.Storage(dtype=torch.bfloat16)},
}


class Run:
    """A bounded table for each of the shardings, named by its place in the list."""

    def __init__(self, shardings, variant="Adam"):
        options = {"capacity": CAPACITY, "eviction": de.LFU(), "admission": de.MinFrequency(2)}
        self.tables = [
            de.Table(str(i), DIM, sharding=sharding, **options, **VARIANTS[variant])
            for i, sharding in enumerate(shardings)
        ]
        self.model = nn.ModuleList(map(de.Embedding, self.tables))
        self.optimizer = de.EmbeddingOptimizer(self.model, lr=0.05)

    def train(self, begin, end):
        rank, world = rank_and_world()
        for step in range(begin, end):
            drawn = torch.randint(len(KEYS), (120,), generator=torch.Generator().manual_seed(step))
            keys = torch.cat([EDGES.repeat(8), KEYS[drawn]])[rank::world]
            sum((m(keys) + torch.arange(DIM)).sin().sum() for m in self.model).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def shares(self):
        return shares(self.model)


def small_blocks():
    return mock.patch.object(writer, "BLOCK_BYTES", 300)


def save(shardings, variant, path, small=False):
    run = Run(shardings, variant).train(0, 2)
    with small_blocks() if small else contextlib.nullcontext():
        de.save(run.model, run.optimizer, path)
    return run.shares()


def load(shardings, variant, path):
    run = Run(shardings, variant)
    de.load(run.model, run.optimizer, path)
    return run.shares()


def test_every_sharding_loads_what_any_other_saved(ranks, tmp_path):
    saved = whole_tables(ranks(4).run(save, EVERY, "Adam", tmp_path))
    assert len(saved["3", "rows"]) == CAPACITY and saved["3", "candidates"]
    for turn in range(len(EVERY)):
        rotated = EVERY[turn:] + EVERY[:turn]
        assert whole_tables(ranks(4).run(load, rotated, "Adam", tmp_path)) == saved, turn


@pytest.mark.parametrize("variant", VARIANTS)
def test_columns_in_more_blocks_than_parts_load_on_other_ranks(ranks, tmp_path, variant):
    before, after = [COLUMNS, TWO_PARTS, de.RowWise()], [TWO_PARTS, de.RowWise(), COLUMNS]
    saved = whole_tables(ranks(4).run(save, before, variant, tmp_path, small=True))
    assert sum(part.blocks for part in Checkpoint(tmp_path).table("0").sections["rows"].parts) > 4
    assert whole_tables(ranks(3).run(load, after, variant, tmp_path)) == saved
    assert whole_tables([load(before, variant, tmp_path)]) == saved


def stop_and_resume(variant, path):
    shardings = [TWO_PARTS, de.ColumnWise(group_size=2)]
    run, resumed = Run(shardings, variant).train(0, 2), Run(shardings, variant).train(9, 10)
    with small_blocks():
        de.save(run.model, run.optimizer, path)
    de.load(resumed.model, resumed.optimizer, path)
    return [each.train(2, 4).shares() for each in (run, resumed)]


@pytest.mark.parametrize("variant", VARIANTS)
def test_columns_resume_with_the_bits_of_the_run_that_never_stopped(ranks, tmp_path, variant):
    unbroken, resumed = zip(*ranks(4).run(stop_and_resume, variant, tmp_path), strict=True)
    assert whole_tables(resumed) == whole_tables(unbroken)


def save_replicas_that_differ(path):
    def halve(tensors, group):
        return [dist.all_reduce(t.div_(2), group=group, async_op=True) for t in tensors]

    shardings = [
        de.ColumnWise(group_size=2, sync=de.Average(3)),
        de.RowWise(group_size=2, sync=de.Average(2, asynchronous=True, hook=halve)),
    ]
    run, synced = (Run(shardings).train(0, 2) for _ in range(2))
    own = [table.read(EDGES).tolist() for table in run.tables]
    de.save(run.model, run.optimizer, path)
    for table in synced.tables:
        table.sync()
    return own, synced.shares()


def without_counters(whole):
    """Each replica counts its own inserts, and a checkpoint keeps the first's."""
    return {key: value for key, value in whole.items() if key[1] != "inserts"}


def test_a_checkpoint_of_averaging_replicas_syncs_first(ranks, tmp_path):
    own, synced = zip(*ranks(4).run(save_replicas_that_differ, tmp_path), strict=True)
    assert all(first != second for first, second in zip(own[0], own[2], strict=True))
    assert whole_tables([load([de.RowWise()] * 2, "Adam", tmp_path)]) == whole_tables(synced)


def rows_of(run):
    stored = [KEYS[table.contains(KEYS)] for table in run.tables]
    assert [table.num_rows() for table in run.tables] == [len(keys) for keys in stored]
    return [(keys, table.read(keys)) for table, keys in zip(run.tables, stored, strict=True)]


def export_with_deltas(path):
    run, token, states = Run(UNLIKE_ROWS, "bf16"), None, []
    for step in range(3):
        for table in run.train(step, step + 1).tables:
            table.erase(EDGES[step : step + 1])
        with small_blocks():
            token = de.export(run.model, path / str(step), since=token)
        states.append(rows_of(run))
    return states


def serve(shardings, path):
    run = Run(shardings, "bf16")
    return [de.load_export(run.model, path / str(step)) and rows_of(run) for step in range(3)]


def test_exports_and_their_deltas_are_served_under_another_sharding(ranks, tmp_path):
    live = ranks(4).run(export_with_deltas, tmp_path)[0]
    assert set(live[1][0][0].tolist()) - set(live[2][0][0].tolist()), "a delta must delete"
    assert_same(serve(UNLIKE_ROWS, tmp_path), live)
    assert_same(ranks(3).run(serve, UNLIKE_ROWS[::-1], tmp_path), [live] * 3)


def import_slices(weight):
    rank, found = dist.get_rank(), []
    for sharding in [*UNLIKE_ROWS, de.ColumnWise(group_size=2, sync=de.Average())]:
        de.shard(table := de.Table("t", DIM, sharding=sharding))
        de.import_dense(table, weight[10 * rank : 10 * rank + 10], first_key=10 * rank)
        found.append((table.num_rows(), table.read(torch.arange(40))))
    return found


def test_a_dense_weight_is_imported_from_each_ranks_slice(ranks):
    weight = torch.arange(40.0 * DIM).view(40, DIM)
    assert_same(ranks(4).run(import_slices, weight), [[(40, weight)] * 5] * 4)


def through_state_dicts(variant, whole):
    run, resumed, filled = (Run(UNLIKE_ROWS, variant) for _ in range(3))
    states = run.train(0, 2).model.state_dict(), run.optimizer.state_dict()
    for target, (model, optimizer) in [(resumed, states), (filled, whole)]:
        target.model.load_state_dict(model)
        target.optimizer.load_state_dict(optimizer)
    refused = error_of(Run(UNLIKE_ROWS[::-1], variant).model.load_state_dict, states[0])
    assert "a share of another sharding" in refused or "only the share of rank" in refused
    return run.train(2, 3).shares(), resumed.train(2, 3).shares(), filled.shares()


@pytest.mark.parametrize("variant", ["Adam", "row-wise Adagrad"])
def test_plain_state_dicts_hold_a_ranks_share_or_a_whole_table(ranks, variant):
    alone = Run(UNLIKE_ROWS, variant).train(0, 2)
    whole = alone.model.state_dict(), alone.optimizer.state_dict()
    results = ranks(3).run(through_state_dicts, variant, whole)
    unbroken, resumed, filled = map(whole_tables, zip(*results, strict=True))
    assert resumed == unbroken
    assert filled == whole_tables([alone.shares()])


def copy_and_train():
    run = Run(UNLIKE_ROWS).train(0, 2)
    before, twin = run.shares(), copy.copy(run)
    twin.model = copy.deepcopy(run.model)
    copied = twin.shares()
    twin.optimizer = de.EmbeddingOptimizer(twin.model, lr=0.05)
    untouched = twin.train(2, 3) and run.shares()
    run.optimizer = None
    run.optimizer = de.EmbeddingOptimizer(run.model, lr=0.05)  # with fresh state, as the copy's
    return before, copied, untouched, twin.shares(), run.train(2, 3).shares()


def test_a_deep_copy_has_the_rows_and_trains_apart(ranks):
    results = zip(*ranks(3).run(copy_and_train), strict=True)
    before, copied, untouched, trained, expected = map(whole_tables, results)
    assert without_optimizer(copied) == without_optimizer(before)
    assert untouched == before
    assert trained == expected != before


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fail_to_write(shardings, path):
    """Rank 1 fails in mid-file. Returns the errors, and the tables of the last good save."""
    run = Run(shardings).train(0, 2)
    de.save(run.model, run.optimizer, path / "saved")
    saved = run.shares()
    run.train(2, 3)
    with small_blocks(), files_of_at_most(100) if dist.get_rank() == 1 else small_blocks():
        errors = [error_of(de.save, run.model, run.optimizer, path / "saved")]
        errors.append(error_of(de.export, run.model, path / "export"))
    de.load(run.model, run.optimizer, path / "saved")
    return errors, saved, run.shares()


@pytest.mark.parametrize(
    "shardings",
    [[COLUMNS, de.ColumnWise(parts=3)], [de.ColumnWise(group_size=2), COLUMNS]],
    ids=["one group", "groups that overlap"],
)
def test_a_write_that_fails_on_one_part_raises_on_all_ranks(ranks, tmp_path, shardings):
    results = ranks(4).run(fail_to_write, shardings, tmp_path, timeout=60)
    errors, saved, loaded = zip(*results, strict=True)
    for error in (error for pair in errors for error in pair):
        assert "cannot be written: File too large" in error and "rank 1" in error
    assert whole_tables(loaded) == whole_tables(saved)
