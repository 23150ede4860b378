"""`de.save` and `de.load` give back everything, on any number of ranks."""

from unittest import mock

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.checkpoint import Checkpoint, writer
from tests.checkpoint.scenario import ODD_NAME, Model, Run, merged, snapshot, without_optimizer
from tests.probes import error_of, ids

EXTRA = {
    "step": 4,
    7: (float("inf"), None, [b"".hex()]),
    "scalar": torch.tensor(3, dtype=torch.int8),
}


def save(run, path):
    with mock.patch.object(writer, "BLOCK_BYTES", 300):  # many blocks, as in a large table
        de.save(run.wrapped, run.trainers, path, extra=EXTRA)


def train_and_save(path):
    run = Run().train(0, 2).track_changes().train(2, 4)
    save(run, path)
    return run.snapshot(), run.train(4, 8).snapshot()


def resume(path, steps_before=0):
    run = Run(seed=1).train(20, 20 + steps_before)
    assert de.load(run.wrapped, run.trainers, path) == EXTRA
    return run.snapshot(), run.train(4, 8).snapshot()


def load_and_save(source, target):
    run = Run(seed=1)
    de.load(run.wrapped, run.trainers, source)
    save(run, target)
    return run.snapshot()


def wholes(results):
    return [merged(snapshots) for snapshots in zip(*results, strict=True)]


@pytest.mark.parametrize("steps_before", [0, 3], ids=["fresh", "used"])
@pytest.mark.parametrize("size", [1, 2])
def test_resuming_gives_the_bits_of_the_run_that_never_stopped(ranks, tmp_path, size, steps_before):
    unbroken = wholes(ranks(size).run(train_and_save, tmp_path))
    assert wholes(ranks(size).run(resume, tmp_path, steps_before)) == unbroken
    assert unbroken[0] != unbroken[1]


def test_two_ranks_then_three_then_one_keep_everything(ranks, tmp_path):
    saved, _ = wholes(ranks(2).run(train_and_save, tmp_path / "two"))
    assert all(saved["items", section] for section in ("rows", "candidates", "deleted"))
    assert merged(ranks(3).run(load_and_save, tmp_path / "two", tmp_path / "three")) == saved
    assert merged([load_and_save(tmp_path / "three", tmp_path / "one")]) == saved
    assert merged(ranks(3).run(load_and_save, tmp_path / "one", tmp_path / "one")) == saved
    assert Checkpoint(tmp_path / "two").table("items").rows == 60
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "three", "two"]
    assert len(list((tmp_path / "one").iterdir())) == 2, "the first save's files must be gone"


@pytest.fixture
def saved(tmp_path):
    return merged(train_and_save(tmp_path)[:1])


def test_the_model_loads_without_optimizer_state(tmp_path, saved):
    run = Run(seed=1).train(20, 23)
    de.load(run.model, None, tmp_path)
    loaded = merged([run.snapshot()])
    assert without_optimizer(loaded) == without_optimizer(saved)
    assert not any(any(record["state"]) for record in loaded["items", "rows"])
    assert run.model.items._sharded.optimizer.steps == 0

    bare = Model(seed=1)
    de.load(bare, None, tmp_path)
    assert merged([snapshot(bare)])["items", "rows"] == without_optimizer(saved)["items", "rows"]


def test_a_lower_capacity_keeps_the_highest_scores(tmp_path, saved):
    run = Run(capacity=10)
    de.load(run.model, run.trainers, tmp_path)
    best = sorted(saved["items", "rows"], key=lambda r: (r["scores"], r["keys"]))[-10:]
    assert merged([run.snapshot()])["items", "rows"] == sorted(best, key=lambda r: r["keys"])


def test_counts_are_not_taken_for_times(tmp_path, saved):
    model = Model(eviction=de.TTL(1), admission=None, storage=de.Storage(dtype=torch.float16))
    de.load(model, None, tmp_path)
    rows = merged([snapshot(model)])["items", "rows"]
    assert [(r["keys"], r["scores"]) for r in rows] == [
        (r["keys"], 4) for r in saved["items", "rows"]
    ]
    then = torch.tensor([record["weights"] for record in saved["items", "rows"]])
    assert [record["weights"] for record in rows] == then.half().tolist()


def test_a_dense_checkpoint_loads_into_a_model_that_gained_an_allowed_table(tmp_path):
    before, after = (torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(2))
    de.save(before, None, tmp_path)
    after.append(de.Table("new", 2))
    after[1].write(ids(5), torch.ones(1, 2))
    optimizer = de.EmbeddingOptimizer(after)
    for allowed in ([], ["other"]):
        message = error_of(de.load, after, optimizer, tmp_path, allow_missing=allowed)
        assert "table 'new'" in message and "allow_missing=['new']" in message
    de.load(after, optimizer, tmp_path, allow_missing=["new"])
    assert after[0].weight.equal(before[0].weight) and after[1].num_rows() == 1


def refusals(path):
    """Each load fails, says why, and changes nothing."""
    messages = {}

    def refuse(name, run, source=path / "good"):
        before = merged([run.snapshot()])
        messages[name] = error_of(de.load, run.wrapped, run.trainers, source)
        assert merged([run.snapshot()]) == before, name

    run = Run().train(0, 2)
    de.save(run.wrapped, run.trainers, path / "good")
    de.save(run.wrapped, run.trainers[1:], path / "stateless")
    run.train(2, 3)
    refuse("absent", run, path / "absent")
    refuse("stateless", run, path / "stateless")
    refuse("rule", Run(optimizer=de.Adagrad()).train(0, 1))
    refuse("dense", Run(dim=5).train(0, 1))
    wider = Run(dim=5).train(0, 1)
    messages["dim"] = error_of(de.load, wider.model, None, path / "good", dense=False)
    assert wider.model.tags._sharded.clock.steps == 1
    run.trainers.reverse()
    refuse("order", run)
    run.trainers.reverse()
    run.wrapped(ids(1, 2, 3)[None]).backward()
    refuse("gradient", run)
    return messages


def test_a_checkpoint_that_does_not_fit_is_refused_on_every_rank(ranks, tmp_path):
    first, second = ranks(2).run(refusals, tmp_path)
    assert first == second
    assert "no checkpoint at" in first["absent"]
    assert f"table {ODD_NAME!r}" in first["stateless"] and "no optimizer" in first["stateless"]
    assert "table 'items': it uses Adagrad" in first["rule"]
    assert "'head.weight' is of shape [1, 11]" in first["dense"]
    assert "table 'items': it has dim=5, but dim=4" in first["dim"]
    assert "MultiStepLR" in first["order"]
    assert "while it has a gradient" in first["gradient"]


def refused_saves(path):
    rank, run = torch.distributed.get_rank(), Run().train(0, 1)
    de.save(run.model, None, path)
    before = merged([run.snapshot()])
    messages = [error_of(de.save, run.train(1, 2).model, None, path, extra={"f": print})]
    messages.append(error_of(de.save, run.model, run.sparse if rank else None, path))
    messages.append(error_of(de.save, run.model, None, path / "checkpoint.json"))
    run.model.head.bias.data += rank
    messages.append(error_of(de.save, run.model, None, path))
    de.load(run.model, None, path)
    assert (
        without_optimizer(merged([run.snapshot()]))["items", "rows"]
        == (without_optimizer(before)["items", "rows"])
    )
    return messages


def test_a_save_that_would_lose_something_is_refused_and_leaves_the_last(ranks, tmp_path):
    first, second = ranks(2).run(refused_saves, tmp_path)
    assert first == second
    causes = ["not pickled", "on every rank or on none", "can be saved", "different dense"]
    assert all(cause in message for cause, message in zip(causes, first, strict=True))
    assert len(list(tmp_path.iterdir())) == 2
