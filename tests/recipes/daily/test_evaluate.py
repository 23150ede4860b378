"""`dynemb evaluate` and `--split-at`."""

import json
from collections import Counter

import pytest

from megatron_dynemb.recipes import Recommender
from tests.cli.commands import output_of, refusal_of
from tests.recipes.daily.days import FIRST, FLAGS, LATE_ITEMS, SECOND, joined, key_of, stored
from tests.recipes.shop import CATEGORIES, ITEMS, written
from tests.recipes.training import metrics_of


def result_of(days, data, *flags):
    return json.loads(output_of("evaluate", days.folder / "0", "--data", data, "--json", *flags))


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_the_scores_are_those_of_the_lists_against_each_next_basket(days, exclude_seen):
    recommender = Recommender(days.folder / "0")
    recommender.add_items({item: CATEGORIES[item] for item in LATE_ITEMS})
    lists = recommender.recommend(SECOND, 12, exclude_seen=exclude_seen)
    own = {user: {each.item for each in best} for user, best in zip(SECOND, lists, strict=True)}
    seen = {u: {i for b in FIRST.get(u, []) for i in b.actions if exclude_seen} for u in SECOND}
    counts = Counter(item for user in FIRST.values() for basket in user for item in basket.actions)
    ranked = sorted(counts, key=lambda item: (-counts[item], key_of(item)))
    popular = {user: {*[i for i in ranked if i not in seen[user]][:12]} for user in SECOND}
    targets = {user: baskets[0].actions.keys() - seen[user] for user, baskets in SECOND.items()}
    groups = [
        targets,
        {user: each for user, each in targets.items() if user in FIRST},
        {user: each for user, each in targets.items() if user not in FIRST},
        {user: each - {*LATE_ITEMS} for user, each in targets.items()},
        {user: each & {*LATE_ITEMS} for user, each in targets.items()},
    ]
    result = result_of(
        days, days.folder / "1.csv", "--top-k=12", *["--exclude-seen"] * exclude_seen
    )
    for name, its in (("HSTU", own), ("most popular", popular)):
        for part, group in zip([result, *result["parts"]], groups, strict=True):
            recalls = [len(its[user] & each) / len(each) for user, each in group.items() if each]
            assert part["scores"][name]["recall@12"] == pytest.approx(sum(recalls) / len(recalls))
        shown = {item for user in its if targets[user] for item in its[user]} - {*LATE_ITEMS}
        assert result["scores"][name]["coverage@12"] == pytest.approx(len(shown) / len(ITEMS[:-3]))
    assert "co-visitation" in result["scores"]


def test_events_that_are_not_later_are_left_out(days, tmp_path):
    both = result_of(days, written(joined(FIRST, SECOND), tmp_path / "both.csv"))
    assert both["scores"] == result_of(days, days.folder / "1.csv")["scores"]
    assert "Left out are" in both["data"]
    said = refusal_of("evaluate", days.folder / "0", "--data", days.folder / "0.csv")
    assert "is later than the run's last, at 2023-11-14 22:21:20 UTC" in said


def test_a_split_at_a_date_is_a_run_on_what_came_before_and_its_evaluation(train, days, tmp_path):
    both = written(joined(FIRST, SECOND), tmp_path / "both.csv")
    train(f"--data {both} {FLAGS} --steps 6 --split-at 15.11.2023 --out {tmp_path}/run")
    for table in ("items", "users"):
        found, expected = (
            stored(r / "checkpoint", table) for r in (tmp_path / "run", days.folder / "0")
        )
        assert found == expected
    result, expected = (
        metrics_of(tmp_path / "run")["result"],
        result_of(days, days.folder / "1.csv"),
    )
    assert (result["scores"], result["parts"]) == (expected["scores"], expected["parts"])
    assert Recommender(tmp_path / "run").recommend(["u15"])[0][0].source == "popular"


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--split-at soon", 1, "--split-at: 'soon' is not a time"),
        ("--split-at 01/02/2023", 1, "could be day first or month first"),
        ("--split-at 2030-01-01", 1, "leaves no event after it. The events are from 2023-11-14"),
        ("--split-at 1700000000", 1, "leaves no event before it"),
        ("--split-at 2023-11-15 --time-column none", 1, "needs a log with times"),
        ("--split-at 2023-11-15 --validate", 2, "takes no --validate"),
    ],
)
def test_a_bad_date_gets_one_line(days, tmp_path, flags, status, message):
    command = f"train --data {days.folder}/0.csv --out {tmp_path} {flags}"
    assert message in refusal_of(*command.split(), status=status)
