"""No hang: ranks that disagree all raise, and a rank that dies ends the job."""

import contextlib
import os
import time

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests.probes import error_of, ids, zero_table
from tests.ranks import Ranks


def _define(difference):
    options = {"name": "t", "dim": 4} | (difference if dist.get_rank() == 2 else {})
    return error_of(de.EmbeddingOptimizer, de.Embedding(de.Table(**options)))


@pytest.mark.parametrize(
    ("difference", "text"),
    [
        ({"dim": 5}, "table 't': ranks 0 and 2 define it with dim=4 and dim=5"),
        ({"seed": 1}, "seed=0 and seed=1"),
        ({"optimizer": de.SGD()}, "optimizer=None and optimizer=SGD("),
        ({"name": "u"}, "table 't': rank 0 has it and rank 2 does not"),
    ],
)
def test_different_definitions(ranks, difference, text):
    for message in ranks(3).run(_define, difference):
        assert text in message


def _diverge(other):
    (table, embedding, optimizer), (_, second, _) = zero_table(name="a"), zero_table(name="b")
    others = {
        "lookup of table 'b'": lambda: second(ids(1)),
        "lookup of table 'a' (no grad)": torch.no_grad()(lambda: embedding(ids(1))),
        "finalize of table 'a'": optimizer.step,
        "num_rows of table 'a'": table.num_rows,
        "write of table 'a'": lambda: table.write(ids(1), torch.ones(1, 2)),
    }
    message = error_of(others[other] if dist.get_rank() == 1 else lambda: embedding(ids(1, 2, 3)))
    return message, embedding(ids(1, 2, 3)).tolist()


@pytest.mark.parametrize(
    "other",
    [
        "lookup of table 'b'",
        "lookup of table 'a' (no grad)",
        "finalize of table 'a'",
        "num_rows of table 'a'",
        "write of table 'a'",
    ],
)
def test_different_operations(ranks, other):
    for message, rows in ranks(3).run(_diverge, other):
        assert f"ranks 0, 2 reached lookup of table 'a'; rank 1 reached {other}." in message
        assert rows == [[0, 0]] * 3


def _save_on_rank_one(path):
    _, embedding, optimizer = zero_table()
    operations = {
        "de.save": lambda: de.save(embedding, optimizer, path),
        "de.load": lambda: de.load(embedding, optimizer, path),
        "de.export": lambda: de.export(embedding, path),
        "de.load_export": lambda: de.load_export(embedding, path),
    }
    if dist.get_rank() == 0:
        operations = dict.fromkeys(operations, lambda: embedding(ids(1)))
    errors = {name: error_of(operation) for name, operation in operations.items()}
    return errors, error_of(de.save, None if dist.get_rank() else embedding, None, path)


def test_a_rank_that_saves_or_loads_meets_one_that_still_trains(tmp_path):
    with contextlib.closing(Ranks(2, group_timeout=30)) as pair:
        for errors, without_a_model in pair.run(_save_on_rank_one, tmp_path):
            for name, message in errors.items():
                assert f"rank 0 reached lookup of table 't'; rank 1 reached {name}." in message
            assert "pass the model itself, not a NoneType" in without_a_model


def _lose_rank_one(how, shared_memory):
    _, embedding, _ = zero_table(exchange=de.Exchange(shared_memory=shared_memory))
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 0:
        store.set("ready", "")
        return error_of(embedding, ids(1))
    store.wait(["ready"])  # or rank 0 might still be connecting to this one
    return os._exit(1) if how == "dies" else time.sleep(7)


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_a_lost_rank_ends_the_others_within_the_groups_timeout(how, shared_memory):
    with contextlib.closing(Ranks(2, group_timeout=5)) as pair:
        message, _ = pair.run(_lose_rank_one, how, shared_memory, may_die=[1], timeout=60)
    assert "lookup of table 't': another rank has died or never arrived" in message
    assert ("Timed out" in message) == (how == "stalls")


def _model_and_its_copy():
    models = [zero_table()[1] for _ in range(2)]
    return error_of(models[dist.get_rank()], torch.arange(10))


def test_tables_of_one_name_in_different_models(ranks):
    for message in ranks(2).run(_model_and_its_copy):
        assert "all reached lookup of table 't', but in different models" in message
