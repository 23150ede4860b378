"""`dynemb train --init-from`."""

import json
import shutil
import signal

import pytest
import torch

from megatron_dynemb.checkpoint import Checkpoint
from megatron_dynemb.recipes import Recommender
from tests.cli.commands import output_of, refusal_of
from tests.recipes.daily.days import (
    FIRST,
    FLAGS,
    LATE_ITEMS,
    SECOND,
    THIRD,
    files_of,
    joined,
    key_of,
    reference_of,
    stored,
)
from tests.recipes.shop import written
from tests.recipes.training import metrics_of
from tests.release.stored import unpack

EVENTS = sum(len(basket.actions) for baskets in SECOND.values() for basket in baskets)


def update(days, flags=""):
    return f"--init-from {days.folder}/0 --data {days.folder}/1.csv --log-interval 1 {flags}"


def test_its_first_loss_is_the_earlier_models_on_the_new_baskets_alone(train, days, tmp_path):
    short = {user: baskets[:2] for user, baskets in SECOND.items() if len(FIRST.get(user, [])) < 6}
    flags = "--negatives 30 --shared-negatives --steps 1", f"--batch-size {len(short) - 1}"
    train(
        update(
            days,
            f"--data {written(short, tmp_path / 'a.csv')} {' '.join(flags)} --out {tmp_path}/r",
        )
    )
    reference, losses = reference_of(days.folder / "0"), []
    for user, baskets in joined(FIRST, short).items():
        window = baskets[-6:]
        own = {item for basket in window for item in basket.actions}
        for t in range(max(len(window) - len(short.get(user, [])), 1), len(window)):
            logits = reference.logits(user, window[:t])
            total = torch.stack([x for i, x in logits.items() if i in own or i not in LATE_ITEMS])
            targets = window[t].actions
            losses.append(sum(total.logsumexp(0) - logits[item] for item in targets) / len(targets))
    assert metrics_of(tmp_path / "r")["training"][0]["loss"] == pytest.approx(
        float(sum(losses) / len(losses)), rel=1e-5
    )


def test_rows_state_and_histories_go_on_and_new_ids_get_rows(days):
    old, new = (days.folder / run / "checkpoint" for run in "01")
    for field in ("weights", "state"):
        before, after = stored(old, "users", field), stored(new, "users", field)
        changed = {key for key in after if before.get(key) != after[key]}
        assert changed == {key_of(user) for user in SECOND if user != "u16"}  # who has one basket
    steps = metrics_of(days.folder / "1")["steps"]
    assert Checkpoint(new).table("items").saved.optimizer.steps == 6 + steps
    came = {i for user in SECOND.values() for basket in user for i in basket.actions} & {
        *LATE_ITEMS
    }
    assert stored(new, "items").keys() - stored(old, "items") == {*map(key_of, came)} != set()
    assert f"with {EVENTS} new events, 2 new users and {len(came)} new items." in days.printed
    assert metrics_of(days.folder / "1")["tables"]["items"]["admitted"] == len(came)
    [best] = Recommender(days.folder / "2").recommend(["u3"])
    expected = reference_of(days.folder / "2").ranking("u3", joined(FIRST, SECOND, THIRD)["u3"])
    assert {each.item: each.score for each in best} == pytest.approx(expected, abs=1e-4)


def test_the_rates_are_the_updates_own(train, days, tmp_path):
    """Adam moves no number by much more than the rate."""
    train(update(days, f"--table-lr 1e-6 --lr 1e-6 --lr-scale 0.5 --steps 1 --out {tmp_path}"))
    assert metrics_of(tmp_path)["training"][0]["lr"] == pytest.approx(5e-7)
    before, after = (stored(run / "checkpoint", "items") for run in (days.folder / "0", tmp_path))
    moved = torch.tensor([*before.values()]) - torch.tensor([after[key] for key in before])
    dense = [
        torch.load(run / "export/dense.pt")["positions"] for run in (days.folder / "0", tmp_path)
    ]
    for change in (moved, dense[0] - dense[1]):
        assert 0 < change.abs().max() < 5e-6


def test_the_delta_has_only_what_changed_and_survives_a_second_export(train, days, tmp_path):
    run = shutil.copytree(days.folder / "1", tmp_path / "run")
    full, delta = (stored(run / "export" / name, "users") for name in ("tables", "delta"))
    assert stored(days.folder / "0/export/tables", "users") | delta == full != delta
    assert "Resuming" in train(f"--resume {run}").printed
    server = Recommender(days.folder / "0")
    server.apply_delta(run)
    server.apply_delta(days.folder / "2")


def test_logs_may_overlap(train, days, tmp_path):
    both = written(joined(FIRST, SECOND), tmp_path / "both.csv")
    printed = train(update(days, f"--data {both} --out {tmp_path}/run")).printed
    assert f"with {EVENTS} new events" in printed and "events already" in printed
    assert metrics_of(tmp_path / "run") == metrics_of(days.folder / "1")


def test_a_stopped_update_resumes_in_any_layout_and_leaves_the_earlier_run(train, days, tmp_path):
    before, command = files_of(days.folder / "0"), update(days, f"--out {tmp_path}")
    stop = {(0, 1): signal.SIGTERM}
    train(f"{command} --pipeline-model-parallel-size 2 --microbatches 2", signals=stop)
    assert (tmp_path / ".prepared").exists() and not (tmp_path / "export").exists()
    assert "Resuming after step 1" in train(f"{command} --tensor-model-parallel-size 2").printed
    expected = metrics_of(days.folder / "1")["training"]
    assert metrics_of(tmp_path)["training"] == [pytest.approx(each, rel=1e-5) for each in expected]
    assert files_of(days.folder / "0") == before and not (tmp_path / ".prepared").exists()
    Recommender(days.folder / "0").apply_delta(tmp_path)


def test_a_run_of_the_first_release_gets_a_delta_and_learns_what_it_held_out(train, tmp_path):
    unpack("runs", tmp_path)
    new = written({"u1": SECOND["u1"]}, tmp_path / "new.csv")
    train(f"--init-from {tmp_path}/finished --data {new} --epochs 1 --out {tmp_path}/next")
    assert len(stored(tmp_path / "next/export/delta", "users")) == 15
    server = Recommender(tmp_path / "finished")
    server.apply_delta(tmp_path / "next")
    assert server.recommend(["u1"]) == Recommender(tmp_path / "next").recommend(["u1"])


def test_only_a_new_run_merges_categories(train, tmp_path):
    unpack("runs", tmp_path)
    log = tmp_path / "shop.csv"
    log.write_text(log.read_text().replace("red|round,Fruit no. 2\n", "RED|round,Fruit no. 2\n"))
    config = json.loads((tmp_path / "stopped/config.json").read_text())
    config["recipe"]["data"], config["training"]["steps"] = str(log), 1
    (tmp_path / "old").mkdir()
    (tmp_path / "old/config.json").write_text(json.dumps(config))
    train(f"--resume {tmp_path}/old")
    train(f"--data {log} {FLAGS} --steps 1 --out {tmp_path}/new")
    rows = [len(stored(tmp_path / run / "checkpoint", "categories")) for run in ("old", "new")]
    assert rows == [4, 3]


def test_events_with_no_times_follow_those_of_the_earlier_run(train, tmp_path):
    (tmp_path / "a.txt").write_text("1 5 6 7\n2 6 5\n3 7 5 6 5\n")
    (tmp_path / "b.txt").write_text("1 8\n1 9\n")
    train(f"--data {tmp_path}/a.txt {FLAGS} --no-user-table --steps 2 --out {tmp_path}/a")
    train(f"--init-from {tmp_path}/a --data {tmp_path}/b.txt --out {tmp_path}/b")
    recommender = Recommender(tmp_path / "b")
    assert recommender.recommend([1]) == recommender.recommend_after([[5, 6, 7, 8, 9]])
    (grown := tmp_path / "c.txt").write_text("1 5 6 7 8 9\n2 6 5 7\n3 7 5 6 5\n4 5 6\n")
    assert "basket of 2 users" in output_of("evaluate", tmp_path / "b", "--data", grown)
    printed = train(f"--init-from {tmp_path}/b --data {grown} --out {tmp_path}/c").printed
    assert "with 3 new events, 1 new users" in printed
    assert "has all events" in refusal_of("evaluate", tmp_path / "c", "--data", grown)
    flags = "--init-from", tmp_path / "c", "--data", grown, "--out", tmp_path / "d"
    assert "has all of these events" in refusal_of("train", *flags)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--dim 16", 2, "has --dim 8, not 16: a run that goes on from it must keep that"),
        ("--seed 1", 2, "has --seed 0, not 1"),
        ("--ttl 3d --negatives-by uniform", 2, "cannot change between --eviction lfu"),
        ("--preset long", 2, "--init-from takes no --preset"),
        ("--out {days}/0", 2, "name a folder outside it"),
        ("--out {days}/0/next", 2, "name a folder outside it"),
        ("--init-from {days}", 2, "has no config.json"),
        ("--data {days}/0.csv", 1, "has all of these events already"),
        ("--data {days}/none.csv", 1, "there is no such file"),
        ("--data {days}/0.csv --split-at 1700000100", 1, "so --split-at must be later"),
        ("--time-column none", 1, "had times, and this one has none"),
        ("--action-column none", 1, "had actions, and this one has none"),
    ],
)
def test_a_bad_update_gets_one_line_and_changes_nothing(days, tmp_path, flags, status, message):
    before = files_of(days.folder)
    command = update(days, f"--out {tmp_path}/new/run {flags.format(days=days.folder)}")
    assert message in refusal_of("train", *command.split(), status=status)
    assert files_of(days.folder) == before and not [*tmp_path.iterdir()]


def test_a_folder_of_the_users_own_is_never_taken_for_the_prepared_log(days, tmp_path):
    (tmp_path / "prepared").mkdir()
    log = written(FIRST, tmp_path / "prepared/log.csv")
    assert "is not a run" in refusal_of("train", "--data", log, "--out", tmp_path, status=2)


def test_a_prepared_log_serves_other_runs_until_its_file_changes(train, tmp_path):
    log = written(FIRST, tmp_path / "log.csv")
    command = f"--data {log} {FLAGS} --steps 1 --prepared {tmp_path}/cache --out {tmp_path}"
    train(f"{command}/a")
    kept = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.npy")}
    train(f"{command}/b --lr 0.1")
    assert {p: p.stat().st_mtime_ns for p in (tmp_path / "cache").rglob("*.npy")} == kept != {}
    written(SECOND | FIRST, log)
    assert "of 17 users" in train(f"{command}/c").printed


def test_export_takes_a_runs_folder(days, tmp_path):
    assert "table 'items'" in output_of("export", days.folder / "1", tmp_path / "out")
    assert stored(tmp_path / "out", "items") == stored(days.folder / "1/checkpoint", "items")
    shutil.copy(days.folder / "1/config.json", tmp_path)
    assert "has no checkpoint yet" in refusal_of("export", tmp_path, tmp_path / "other")
