"""Capacity, eviction, time to live, admission, row type and device budget as flags."""

from collections import Counter

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.checkpoint import Checkpoint
from megatron_dynemb.recipes import Recommender
from tests.cli.commands import refusal_of
from tests.recipes.daily.days import FIRST, FLAGS, SECOND, THIRD, joined, key_of, stored
from tests.recipes.shop import ITEMS, written
from tests.recipes.training import metrics_of

ONE_PASS = f"{FLAGS} --max-length 16 --batch-size 15 --steps 1 --holdout none"
HISTORIES = Counter(i for user in FIRST.values() for i in {i for b in user for i in b.actions})


def test_admission_and_capacity_go_by_uses_and_are_reported(train, days, tmp_path):
    flags = f"--data {days.folder}/0.csv {ONE_PASS} --admission 6 --capacity 5 --out {tmp_path}"
    printed = train(f"{flags} --row-dtype bfloat16 --device-bytes 1.5MiB").printed
    admitted = sorted((uses, key_of(item)) for item, uses in HISTORIES.items() if uses >= 6)
    assert stored(tmp_path / "checkpoint", "items").keys() == {key for _, key in admitted[-5:]}
    counts = [5, len(admitted), len(HISTORIES) - len(admitted), len(admitted) - 5]
    assert [*metrics_of(tmp_path)["tables"]["items"].values()] == counts and all(counts)
    assert ["items", *map(str, counts)] in map(str.split, printed.splitlines())
    items = Checkpoint(tmp_path / "checkpoint").table("items")
    assert next(items.batches("rows"))["weights"].dtype == torch.bfloat16
    assert items.saved.options["storage"]["device_bytes"] == 3 << 19
    recommender = Recommender(tmp_path)
    assert len(recommender.recommend(["nobody"])[0]) == 5
    assert len(recommender.similar(ITEMS[2:3], 30, allowed=ITEMS)[0]) > 5  # by their categories


def test_time_to_live_is_in_the_datas_time_and_reaches_servers(train, days, tmp_path):
    flags = f"{FLAGS} --steps 6 --holdout none --ttl 36h --negatives-by uniform"
    train(f"--data {written(joined(FIRST, SECOND), tmp_path / 'a.csv')} {flags} --out {tmp_path}/a")
    layout = "--pipeline-model-parallel-size 2"
    train(f"--init-from {tmp_path}/a --data {days.folder}/2.csv {layout} --out {tmp_path}/b")
    recent = joined(SECOND, THIRD)
    assert stored(tmp_path / "b/checkpoint", "users").keys() == {*map(key_of, recent)}
    times = {
        key_of(i): b.seconds
        for b in sorted((b for u in recent.values() for b in u), key=lambda b: b.seconds)
        for i in b.actions
    }
    scores = stored(tmp_path / "b/checkpoint", "items", "scores")
    assert scores.items() <= times.items() and len(scores) > 20
    assert (
        metrics_of(tmp_path / "b")["tables"]["users"]["evicted"] == len(FIRST.keys() - recent) > 0
    )
    server = Recommender(tmp_path / "a")
    server.apply_delta(tmp_path / "b")
    assert server.recommend(FIRST) == Recommender(tmp_path / "b").recommend(FIRST)


@pytest.mark.parametrize("flag", ["--capacity 5", "--row-dtype float16"])
def test_an_update_that_changes_the_earlier_rows_has_no_delta(train, days, tmp_path, flag):
    command = f"--init-from {days.folder}/0 --data {days.folder}/1.csv --steps 1 --out {tmp_path}"
    assert "There is no delta" in train(f"{command} {flag}").printed
    with pytest.raises(de.TableError, match="has no delta"):
        Recommender(days.folder / "0").apply_delta(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ttl 30", "--ttl: expected something like 90min, 12h, 30d or 8w, got '30'"),
        ("--ttl 0d", "--ttl: expected a second or more"),
        ("--ttl 3d --eviction lfu", "takes no --eviction lfu"),
        ("--eviction lru", "pass --negatives-by uniform"),
        ("--device-bytes lots", "--device-bytes: expected something like"),
        ("--capacity 0", "--capacity: expected a whole number from 1"),
    ],
)
def test_a_bad_table_flag_gets_one_line(flags, message, tmp_path):
    assert message in refusal_of("train", "--out", tmp_path, *flags.split(), status=2)


def test_one_wrong_date_does_not_expire_the_table(tmp_path):
    log = written(FIRST | {"x": [FIRST["u0"][0]._replace(seconds=4 * 10**9)]}, tmp_path / "a.csv")
    said = refusal_of("train", "--data", log, "--ttl=30d", "--out", tmp_path / "run")
    assert "at 2096-10-02 07:06:40 UTC, so nearly all rows would expire" in said


def test_time_to_live_needs_times(days, tmp_path):
    flags = "--data", days.folder / "0.csv", "--time-column=none", "--ttl=3d", "--out", tmp_path
    assert "--ttl needs a log with times" in refusal_of("train", *flags)
