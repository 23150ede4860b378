"""A run with --patience slows, ends, keeps its best step, and can go on to train on all events."""

import json
import random
import re
import signal

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.recipes.hstu.data import Data
from megatron_dynemb.recipes.run.early_stopping import EarlyStopping
from megatron_dynemb.recipes.run.loop import _as_many_epochs
from megatron_dynemb.recipes.run.settings import TrainConfig
from tests.cli.commands import output_of, refusal_of
from tests.recipes.run.test_resume import exported
from tests.recipes.training import metrics_of

FLAGS = "--dim 8 --batch-size 64 --patience 3 --lr 0.05 --table-lr 0.05 --log-interval 1"
FLAGS += " --lr-warmup-fraction 0 --temperature 0.2"


@pytest.mark.parametrize(
    ("scores", "limit", "expected"),
    [
        ([1] * 9, 100, (2, 8, 14)),
        ([1, 2, 1, 1, 3, 1, 1, 1, 1, 1, 1, 1], 100, (10, 16, 22)),
        ([1, 1, 1, 1, 1, 2, 1, 1, 1, 1], 100, (12, 8, 18)),
        (range(20), 19, (19, 18, 19)),
    ],
)
def test_the_rates_fall_once_and_then_it_ends(scores, limit, expected):
    stopping, step, scores = EarlyStopping(patience=6, limit=limit), 0, iter(scores)
    while step < stopping.earliest_end:
        step += 1
        if stopping.validates_after(step):
            stopping.observe(step, next(scores))
    assert (stopping.best_step, stopping.slowed_after, step) == expected


def test_training_on_more_examples_stretches_the_curve_of_the_rates_too():
    found = EarlyStopping(patience=6, limit=100, best_step=80, slowed_after=70)
    training, schedule = _as_many_epochs(TrainConfig(epochs=3.0), found, 2.5)
    assert (training.steps, schedule.steps, schedule.slowed_after) == (250, 200, 175)


@pytest.fixture(scope="module")
def folder(train, tmp_path_factory):
    """Users walk a ring of 60 items in small random strides. Only u0 ends with the item `last`."""
    folder, rng, lines = tmp_path_factory.mktemp("patience"), random.Random(0), []
    for user in range(200):
        item = rng.randrange(60)
        for time in range(rng.randint(4, 7)):
            item += rng.randint(1, 6)
            lines.append(f"u{user},i{item % 60},{1_600_000_000 + time}")
    lines = ["user_id,item_id,timestamp", *lines, "u0,last,1700000000"]
    (folder / "log.csv").write_text("\n".join(lines))
    outcome = train(f"--data {folder}/log.csv {FLAGS} --out {folder}/whole")
    assert outcome.results == [0, 0]
    (folder / "printed").write_text(outcome.printed)
    return folder


def best_of(metrics):
    return max(metrics["validation"], key=lambda point: point["ndcg@10"])


def test_it_slows_ends_and_reports_the_best_step_beside_the_baselines(folder):
    metrics, printed = metrics_of(folder / "whole"), (folder / "printed").read_text()
    best, result = best_of(metrics)["step"], metrics["result"]
    assert (result["split"], result["step"]) == ("test", best)
    assert best + 3 <= metrics["steps"] == metrics["training"][-1]["step"] < 100
    assert [point["lr"] for point in metrics["training"][-3:]] == pytest.approx([0.01] * 3)
    assert [*result["scores"]] == [
        "HSTU",
        "HSTU without the prior",
        "most popular",
        "co-visitation",
    ]
    hit, popular = (result["scores"][name]["hit@10"] for name in ("HSTU", "most popular"))
    assert hit > 2 * popular
    assert result["errors"]["HSTU"]["hit@10"] == pytest.approx((hit * (1 - hit) / 199) ** 0.5)
    for name in ("HSTU", "HSTU without the prior"):
        lead = result["scores"][name]["hit@10"] - result["scores"]["co-visitation"]["hit@10"]
        word = "beats" if lead > 0 else "LOSES to" if lead else "ties with"
        assert f"\n{name} {word} co-visitation" in printed
    assert "--exclude-seen --no-repeat-head" in printed
    assert re.search(r"step +1/\d+\+ .* at least \d+ s left", printed)
    assert not (folder / "whole" / "best").exists()


def test_it_keeps_the_rows_and_the_scores_of_the_best_step(train, folder, tmp_path):
    best, command = best_of(metrics_of(folder / "whole")), f"--data {folder}/log.csv {FLAGS}"
    train(f"{command} --out {tmp_path}/stopped", signals={(0, best["step"]): signal.SIGTERM})
    kept, stopped = (item_rows(run) for run in (folder / "whole", tmp_path / "stopped"))
    assert torch.equal(kept, stopped)
    train(f"{command} --validate --out {tmp_path}/tuned")
    scores = metrics_of(tmp_path / "tuned")["result"]["scores"]
    assert {"step": best["step"], **scores["HSTU without the prior"]} == best
    assert scores["HSTU"]["ndcg@10"] >= best["ndcg@10"]


def item_rows(run):
    table = de.Table("items", 8, eviction=de.LFU())
    de.load(table, None, run / "checkpoint", dense=False)
    return table.read(de.hash_keys([f"i{number}" for number in range(60)]))


def test_it_resumes_with_the_same_bits_also_after_its_best_step(train, folder, tmp_path):
    command, whole = f"--data {folder}/log.csv {FLAGS} --out {tmp_path}", folder / "whole"
    for step in (2, metrics_of(whole)["steps"] - 1):
        assert train(command, signals={(1, step): signal.SIGTERM}).results == [signal.SIGTERM] * 2
    for _ in range(2):  # the second time it has ended already
        assert train(command).results == [0, 0]
        assert (metrics_of(tmp_path), exported(tmp_path)) == (metrics_of(whole), exported(whole))
    refusal = refusal_of("train", "--resume", tmp_path, "--no-exclude-seen", status=2)
    assert "is a run with --exclude-seen True" in refusal


def test_the_export_ranks_with_the_prior_that_was_evaluated(train, folder, tmp_path):
    """On the log without its last events, the export must make the lists that the test scored."""
    run = tmp_path / "run"
    train(f"--data {folder}/log.csv {FLAGS} --steps 4 --prior-weight 2 --out {run}")
    data = Data.from_export(run / "export")
    split = data.baskets.hold_out_last()
    Data(baskets=split.history, catalog=data.catalog).export(run / "export")
    (run / "export" / "covisitation.npz").unlink()  # It has counted the last events too.
    output_of("recommend", run, "--all", "--out", tmp_path / "lists.jsonl")
    rows = map(json.loads, (tmp_path / "lists.jsonl").read_text().splitlines())
    last = {
        data.catalog.user_ids([key])[0]: data.catalog.item_ids(target)[0]
        for key, target in zip(data.baskets.user_keys, split.targets, strict=True)
    }
    found = sum(1 / row["rank"] for row in rows if row["item"] == last[row["user"]]) / len(last)
    scores = metrics_of(run)["result"]["scores"]
    assert found == pytest.approx(scores["HSTU"]["mrr@10"])
    assert found > scores["HSTU without the prior"]["mrr@10"]


def test_the_layout_changes_no_decision(train, folder, tmp_path):
    command = f"--data {folder}/log.csv {FLAGS} --steps 4 --dropout 0 --holdout none"
    layouts = ["--ranks 1", *(f"--{kind}-model-parallel-size 2" for kind in ("tensor", "pipeline"))]
    found = []
    for number, layout in enumerate(layouts):
        assert not any(train(f"{command} {layout} --out {tmp_path}/{number}").results)
        rehearsal, final = (metrics_of(tmp_path / f"{number}/{each}") for each in ("rehearsal", ""))
        found.append([*rehearsal["training"], *rehearsal["validation"], *final["training"]])
    assert found[1:] == 2 * [[pytest.approx(point, rel=1e-4) for point in found[0]]]


def test_without_a_holdout_it_trains_again_on_all_events_for_as_long(train, folder, tmp_path):
    command = f"--data {folder}/log.csv {FLAGS} --holdout none --out {tmp_path}"
    assert train(f"{command}/whole").results == [0, 0]
    rehearsal, final = metrics_of(tmp_path / "whole" / "rehearsal"), metrics_of(tmp_path / "whole")
    assert rehearsal["result"]["split"] == "validation" and final["result"] is None
    assert final["steps"] == len(final["training"]) == best_of(rehearsal)["step"]
    assert "its scores flatter it" in rehearsal["result"]["remarks"][-1]
    rates = [[point["lr"] for point in each["training"]] for each in (final, rehearsal)]
    assert rates[0] == rates[1][: final["steps"]]
    for run, knows_it in ((tmp_path / "whole", True), (folder / "whole", False)):
        assert (" last" in output_of("recommend", run, "--user=u1", "--top-k=99")) == knows_it

    stop = {(0, 2): signal.SIGTERM}  # once in the rehearsal, and once after it
    assert train(f"{command}/stopped", signals=stop).results == [signal.SIGTERM] * 2
    assert "Now again" in train(f"{command}/stopped", signals=stop).printed
    assert train(f"{command}/stopped").results == [0, 0]
    assert exported(tmp_path / "stopped") == exported(tmp_path / "whole")
