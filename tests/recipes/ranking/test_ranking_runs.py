"""Both rankers through Megatron, and the commands that use their runs."""

import json
import re
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest

import megatron_dynemb as de
from megatron_dynemb.recipes import Ranker
from megatron_dynemb.recipes.ranking.evaluation.metrics import measure
from megatron_dynemb.recipes.registry import CONFIG_CLASSES
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.recipe import Evaluation
from megatron_dynemb.recipes.run.reports.printing import as_tables
from tests.cli.commands import output_of, refusal_of
from tests.recipes.daily.days import files_of
from tests.recipes.ranking.impressions import SMALL, columns_of, impressions, items_file, written
from tests.recipes.training import metrics_of

LOG = impressions(110)
LATER = impressions(50, seed=1, users=7, start=LOG[-1]["time"] + 1)
IN_TIME = "--order time --windows 3 --log-interval 1"


@pytest.fixture(scope="module", params=["hstu", "dlrm"])
def folder(request, train, tmp_path_factory):
    """Has the run `first`, whose 96 examples fill 8 steps, and `whole`, whose last has 2."""
    folder = tmp_path_factory.mktemp(request.param)
    data = f"--data {written(LOG, folder / 'log.csv')} --items {items_file(folder / 'items.csv')}"
    (folder / "flags").write_text(flags := f"--model {request.param} {data} {SMALL} {IN_TIME}")
    written(LATER, folder / "later.csv")
    assert train(f"{flags} --held-out 0.12 --ranks 1 --out {folder}/first").results == [0]
    whole = f"{flags} --holdout none --microbatches 2 --out {folder}/whole"
    assert train(whole).results == [0, 0]
    return folder


def scores_of(ranker, rows):
    chances = ranker.score(columns_of(rows))["clicked"]
    users = np.unique([row["user"] for row in rows], return_inverse=True)[1]
    return measure(
        np.log(chances / (1 - chances)), np.array([r["clicked"] == 1 for r in rows]), users
    )


def own_scores(result):
    return next(iter(result["scores"].values()))


def test_any_layout_and_a_stop_give_the_same_losses_and_scores(train, folder, tmp_path):
    command = f"{(folder / 'flags').read_text()} --held-out 0.12 --out {tmp_path}"
    kinds = ["tensor", "pipeline"] * ("hstu" in command)
    for step, kind in enumerate(kinds, start=2):
        layout = f"--{kind}-model-parallel-size 2 --microbatches 3"
        train(f"{command} {layout}", signals={(0, step): signal.SIGTERM})
    train(f"{command} --microbatches 3", signals={(1, 6): signal.SIGTERM})
    assert "Resuming after step 6" in train(command).printed
    found, expected = metrics_of(tmp_path), metrics_of(folder / "first")
    assert [point["step"] for point in expected["validation"]] == [2, 5]
    assert found["tables"] == expected["tables"]
    for curve in ("training", "validation"):
        assert found[curve] == [pytest.approx(point, rel=1e-4) for point in expected[curve]]
    for ours, theirs in zip(
        *([m["result"], *m["result"]["parts"]] for m in (found, expected)), strict=True
    ):
        assert ours["scores"] == {
            n: pytest.approx(e, rel=1e-4) for n, e in theirs["scores"].items()
        }


def test_the_export_scores_the_test_split_as_the_run_did(folder):
    ranker, result = Ranker(folder / "first"), metrics_of(folder / "first")["result"]
    assert ranker.labels == ["clicked", "liked"]
    assert own_scores(result) == pytest.approx(scores_of(ranker, LOG[96:]), rel=1e-5)
    assert [*result["scores"]][1:] == ["item's rate", "logistic regression"]


def test_one_pass_learns_its_latest_examples_at_the_full_rate(folder):
    settings = RunFolder(folder / "first").read_config(CONFIG_CLASSES).settings()
    assert (settings["order"], settings["lr_decay_style"]) == ("time", "constant")


def test_the_printed_table_of_windows_keeps_its_columns_apart():
    scores = {"DLRM": {"log loss": 0.5, "norm. entropy": 0.7}}
    assert "log loss  norm. entropy" in as_tables(Evaluation(measured="windows", scores=scores))


def test_a_window_is_scored_by_the_model_that_has_not_learned_it(train, folder, tmp_path):
    flags = f"{(folder / 'flags').read_text()} --held-out 0.12 --ranks 1 --lr-warmup-fraction 0"
    train(f"{flags} --out {tmp_path}/all")
    train(f"{flags} --steps 2 --out {tmp_path}/two")
    [window, _], expected = (
        metrics_of(tmp_path / "all")["validation"],
        scores_of(Ranker(tmp_path / "two"), LOG[24:60]),
    )
    assert {name: window[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_daily_loop(train, folder, tmp_path):
    before, both = files_of(folder / "whole"), written(LOG + LATER, tmp_path / "both.csv")
    result = json.loads(output_of("evaluate", folder / "whole", "--data", both, "--json"))
    assert "Left out are 110 examples" in result["data"]
    new = sum(row["user"] > "u4" for row in LATER)
    assert f"clicked, for the examples of new users: {new}," in str(result["parts"])

    command = f"--init-from {folder}/whole --data {both}"
    train(f"{command} --lr-scale 1e-6 --admission 999 --out {tmp_path}/frozen")
    assert own_scores(result) == pytest.approx(
        scores_of(Ranker(tmp_path / "frozen"), LATER), rel=1e-5
    )
    assert "the 50 examples that are new" in train(f"{command} --out {tmp_path}/next").printed
    assert metrics_of(tmp_path / "next")["tables"]["users"]["admitted"] == 2
    server, expected = Ranker(folder / "whole"), scores_of(Ranker(tmp_path / "next"), LATER)
    assert scores_of(server, LATER) != expected
    server.apply_delta(tmp_path / "next")
    assert scores_of(server, LATER) == expected and files_of(folder / "whole") == before


def test_an_update_learns_what_was_held_out_and_scores_all_windows(train, folder, tmp_path):
    command = f"--init-from {folder}/first --data {folder}/log.csv --out {tmp_path}"
    held_out = sum(row["time"] >= LOG[96]["time"] for row in LOG)
    assert f"the {held_out} examples that are new" in train(command).printed
    assert [point["step"] for point in metrics_of(tmp_path)["validation"]] == [0, 1]


@pytest.mark.parametrize("kept", [("time", "device"), ("user", "item"), ("device",)])
def test_a_log_that_has_grown_is_known_without_users_or_times(train, tmp_path, kept):
    rows = [{name: row[name] for name in ("clicked", *kept)} for row in LOG + LATER]
    first, both = written(rows[:110], tmp_path / "a.csv"), written(rows, tmp_path / "b.csv")
    train(f"--model dlrm --data {first} --holdout none --bf16 --out {tmp_path}/a")
    assert "the later examples: 50," in output_of("evaluate", tmp_path / "a", "--data", both)
    printed = train(f"--init-from {tmp_path}/a --data {both} --out {tmp_path}/b").printed
    assert "the 50 examples that are new" in printed
    assert "no example of" in refusal_of("evaluate", tmp_path / "b", "--data", both)


def test_a_run_by_positions_takes_candidates_with_and_without_a_header(train, tmp_path):
    lines = [f"{row['user']},{row['item']},{['no', 'yes'][row['clicked']]}\n" for row in LOG]
    (log := tmp_path / "log.csv").write_text("".join(lines))
    flags = "--user-column 1 --item-column 2 --label-column 3 --steps 2 --bf16 --objective rank"
    assert "110 examples" in train(f"--data {log} {flags} --out {tmp_path}/run").printed
    named = written([{"item": row["item"], "user": row["user"]} for row in LOG], tmp_path / "a.csv")
    found, expected = (next(Ranker(tmp_path / "run").score_file(each)) for each in (log, named))
    assert found == expected and len(found) == 110
    said = refusal_of("rank", tmp_path / "run", "--candidates", log, "--out", tmp_path / "b.csv")
    assert "are apart: sort them by user" in said


def test_a_split_at_a_date_is_tested_as_a_finished_run_is(train, folder, tmp_path):
    both, date = written(LOG + LATER, tmp_path / "both.csv"), LOG[-1]["time"] + 1
    train(f"{(folder / 'flags').read_text()} --data {both} --split-at {date} --out {tmp_path}/run")
    expected = json.loads(output_of("evaluate", tmp_path / "run", "--data", both, "--json"))
    assert metrics_of(tmp_path / "run")["result"]["scores"] == expected["scores"]
    assert "later examples: 50," in expected["measured"]


def test_the_command_ranks_each_users_candidates(folder, tmp_path):
    lists = [
        {"user": user, "rank": n, "item": f"i{n}", "score": 0}
        for user in ("u1", "x")
        for n in range(9)
    ]
    (tmp_path / "lists").mkdir()
    for at, part in enumerate([lists[:4], lists[4:]]):
        written(part, tmp_path / f"lists/{at}.csv")
    out = tmp_path / "ranked.parquet"
    said = output_of("rank", folder / "whole", "--candidates", tmp_path / "lists", "--out", out)
    assert "of 18 candidates" in said and "count as empty: price, device, tags" in said
    found = pq.read_table(out).to_pydict()
    assert [*found] == ["user", "rank", "item", "clicked", "liked"]
    full = [
        row | {"price": "", "device": "", "tags": "", "time": LOG[-1]["time"] + 1} for row in lists
    ]
    assert found["liked"] == pytest.approx(
        Ranker(folder / "whole").score(columns_of(full))["liked"]
    )
    for some in (slice(9), slice(9, 18)):
        assert found["rank"][some] == [*(-np.array(found["clicked"][some])).argsort().argsort() + 1]


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ({"item": ["a"]}, "found no column 'user' for the user"),
        ({"user": ["a"], "item": ["a", "b"]}, "no table of columns"),
        ({"user": ["a"], "item": ["a"], "price": ["low"]}, "row 1, column 'price': 'low' is not"),
    ],
)
def test_bad_candidates_are_named(folder, candidates, message):
    with pytest.raises(de.TableError, match=re.escape(message)):
        Ranker(folder / "first").score(candidates)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("train --objective rank", 2, "--objective rank needs --data"),
        ("train --model dlrm --objective retrieve", 2, "a DLRM only ranks"),
        ("train {flags} --patience 3", 2, "a ranker takes no --patience"),
        ("train {flags} --epochs 2", 2, "--order time is one pass"),
        ("train {flags} --negatives 3", 2, "--negatives is for --model hstu, not --model"),
        ("train {flags} --shape histories", 2, "--shape is for retrieval"),
        ("train --init-from {run} --data x --positive 1", 2, "a ranker keeps its labels"),
        ("train --init-from {run} --data {run}/../log.csv", 1, "has all of these examples already"),
        ("train --init-from {run} --data {run}/../items.csv", 1, "found no column 'clicked'"),
        ("evaluate {run} --data x --top-k 3", 2, "--top-k is not for a run of"),
        ("recommend {run} --user u1", 1, "--objective rank, not --model hstu"),
    ],
)
def test_a_bad_command_gets_one_line(folder, tmp_path, monkeypatch, command, status, message):
    monkeypatch.chdir(tmp_path)
    command = command.format(flags=(folder / "flags").read_text(), run=folder / "whole")
    assert message in refusal_of(*command.split(), status=status)
