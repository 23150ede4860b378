"""`Recommender`, and the cold start of `dynemb recommend`."""

import json
import math
import re
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.recipes import Recommender
from megatron_dynemb.recipes.hstu.serving import index
from tests.cli.commands import output_of
from tests.recipes.daily.days import FIRST, LATE_ITEMS, NOBODY, SECOND, key_of, reference_of
from tests.recipes.shop import CATEGORIES, ITEMS, Basket, written

KNOWN = ITEMS[:-3]
COUNTS = Counter(item for user in FIRST.values() for basket in user for item in basket.actions)
POPULAR = sorted(COUNTS, key=lambda item: (-COUNTS[item], key_of(item)))


@pytest.fixture
def recommender(days, monkeypatch):
    monkeypatch.setattr(index, "_SCORES_AT_ONCE", 8)
    return Recommender(days.folder / "0")


@pytest.fixture(scope="module")
def reference(days):
    return reference_of(days.folder / "0", top_k=30)


def assert_ranks_as(best, logits, among, k=10):
    expected = sorted(among, key=lambda item: -logits[item])[:k]
    assert [each.item for each in best] == expected
    assert [e.score for e in best] == pytest.approx([float(logits[i]) for i in expected], abs=1e-4)


@pytest.mark.parametrize(
    "filters", [{}, {"banned": ITEMS[::2]}, {"allowed": [*ITEMS[:9], "x"], "banned": ITEMS[:2]}]
)
def test_lists_have_the_best_of_the_permitted_items(recommender, reference, filters):
    among = [
        i
        for i in KNOWN
        if i in filters.get("allowed", ITEMS) and i not in filters.get("banned", ())
    ]
    popular, *lists = recommender.recommend(["stranger", *FIRST], **filters)
    for (user, baskets), best in zip(FIRST.items(), lists, strict=True):
        assert_ranks_as(best, reference.logits(user, baskets[-5:]), among)
    assert [each.item for each in popular] == [item for item in POPULAR if item in among][:10]
    assert popular[0].score == pytest.approx(math.log(COUNTS[popular[0].item] / COUNTS.total()))
    assert (popular[0].source, lists[0][0].source) == ("popular", "model")
    assert recommender.recommend(["u1", "x"], allowed=[]) == [[], []]


def test_a_history_needs_no_user(recommender, reference):
    actions = Counter(
        a for user in FIRST.values() for basket in user for a in basket.actions.values()
    )
    [(usual, _)] = actions.most_common(1)
    history, steps = [ITEMS[3], "unknown", ITEMS[:2]], [ITEMS[3:4], ITEMS[:2]]
    for seconds, times in ((None, [0, 120]), ([[0, 5, 9000], [], [1]], [0, 9000])):
        best, empty, unknown = recommender.recommend_after([history, [], ["x"]], seconds=seconds)
        baskets = [Basket(t, dict.fromkeys(s, usual)) for t, s in zip(times, steps, strict=True)]
        assert_ranks_as(best, reference.logits(NOBODY, baskets), KNOWN)
        assert empty == unknown == recommender.recommend(["stranger"])[0]


def test_vectors_give_the_scores_and_the_similar_items(recommender, reference):
    ids, vectors = recommender.item_vectors()
    rows = reference.rows["items"]
    assert sorted(ids) == sorted(KNOWN)
    np.testing.assert_array_equal(vectors, torch.stack([rows[item] for item in ids]))
    plain = reference_of_without_repeats(reference).logits("u1", FIRST["u1"][-5:])
    scores = vectors @ recommender.user_vectors(["u2", "u1"])[1]
    assert scores.tolist() == pytest.approx([float(plain[item]) for item in ids], abs=1e-5)
    cosines = {item: torch.cosine_similarity(rows[item], rows[ITEMS[0]], 0) for item in KNOWN}
    assert_ranks_as(
        recommender.similar(ITEMS[1::-1], 4, banned=[ITEMS[1]])[1], cosines, KNOWN[2:], 4
    )


def reference_of_without_repeats(reference):
    config = type(reference.config)(**vars(reference.config) | {"repeat_head": False})
    return type(reference)(config, reference.weights, reference.rows)


def test_a_new_item_gets_the_mean_of_its_categories(recommender, reference, days):
    def centre(category):
        rows = reference.rows["items"]
        return torch.stack([rows[item] for item in KNOWN if category in CATEGORIES[item]]).mean(0)

    late = LATE_ITEMS[0]
    assert recommender.add_items({late: ["RED", "ripe", "odd"], "b": ["odd"]}) == ["b"]
    [vector] = recommender.item_vectors([late])[1]
    assert vector.tolist() == pytest.approx(((centre("red") + centre("ripe")) / 2).tolist())
    [[only]] = recommender.recommend(["u1"], allowed=[late, "b", "c"])
    assert (only.item, only.score) == (
        late,
        pytest.approx(vector @ recommender.user_vectors(["u1"])[0], abs=1e-6),
    )
    recommender.apply_delta(days.folder / "1")
    np.testing.assert_array_equal(
        *(r.item_vectors([late])[1] for r in (recommender, Recommender(days.folder / "1")))
    )


def test_a_run_that_has_trained_an_added_item_decides_its_categories(recommender, days):
    recommender.add_items(dict.fromkeys(LATE_ITEMS[:1], ("round",)))
    recommender.apply_delta(days.folder / "1")
    histories = [LATE_ITEMS[:1]]
    expected = Recommender(days.folder / "1").recommend_after(histories)
    assert recommender.recommend_after(histories) == expected


def test_threads_see_one_run_or_the_next_while_deltas_are_applied(recommender, days):
    users, ended = ["u1", "u3", "u15", "u17"], threading.Event()
    states = [Recommender(days.folder / run).recommend(users) for run in "012"]

    def ask():
        seen = [states.index(recommender.recommend(users))]
        while not ended.is_set():
            seen.append(states.index(recommender.recommend(users)))
        return [*seen, states.index(recommender.recommend(users))]

    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(ask) for _ in range(3)]
        try:
            with pytest.raises(de.TableError, match="is a delta on"):
                recommender.apply_delta(days.folder / "2")
            assert recommender.recommend(users) == states[0]
            for run in "12":
                recommender.apply_delta(days.folder / run)
        finally:
            ended.set()
        for seen in (each.result(timeout=60) for each in answers):
            assert seen == sorted(seen) and seen[-1] == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: r.recommend("u1"), "for one, pass ['u1']"),
        (lambda r: r.recommend([1.5]), "an id is a string or an integer, not 1.5"),
        (lambda r: r.recommend(["u1"], 0), "k must be a whole number from 1"),
        (lambda r: r.recommend_after(["a", "b"]), "for one, pass [history]"),
        (lambda r: r.recommend_after([["a"]], seconds=[[1, 2]]), "one time for each step"),
        (lambda r: r.similar(["x"]), "item 'x' has no row"),
        (lambda r: r.user_vectors(["x"]), "user 'x' has no history"),
        (lambda r: r.add_items({"x": "red"}), "categories must be a list"),
    ],
)
def test_a_bad_call_names_its_cause(recommender, call, message):
    with pytest.raises(de.TableError, match=re.escape(message)):
        call(recommender)


def test_the_command_marks_popular_lists_and_takes_histories(
    days, recommender, reference, tmp_path
):
    run, out = days.folder / "0", tmp_path / "lists.jsonl"
    assert "these are the popular items" in output_of("recommend", run, "--user=stranger")
    [best] = recommender.recommend_after([ITEMS[:2]])
    printed = output_of("recommend", run, "--history", *ITEMS[:2]).splitlines()[1:]
    assert [line.split()[2] for line in printed] == [each.item for each in best]

    shop = {"u1": FIRST["u2"], "lost": [Basket(SECOND["u1"][0].seconds, {LATE_ITEMS[0]: "buy"})]}
    said = output_of(
        "recommend", run, "--histories", written(shop, tmp_path / "a.csv"), "--out", out
    )
    assert "2 users" in said and "1 of them the popular list" in said
    rows = [*map(json.loads, out.read_text().splitlines())]
    assert {(row["user"], row["source"]) for row in rows} == {("u1", "model"), ("lost", "popular")}
    found = {row["item"]: row["score"] for row in rows if row["user"] == "u1"}
    logits = reference.logits("u1", FIRST["u2"])
    assert found == pytest.approx({item: float(logits[item]) for item in found}, abs=1e-4)

    (tmp_path / "new.csv").write_text("Product;Genre\nfig;Red\n")
    flags = "--user=u1", "--top-k=99", "--new-items", tmp_path / "new.csv"
    assert " fig" in output_of("recommend", run, *flags)


def test_serving_imports_no_megatron(days):
    code = (
        "import sys; from megatron_dynemb.recipes import Recommender; "
        "assert Recommender(sys.argv[1]).recommend(['u1'])[0] and 'megatron' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, days.folder / "0"], check=True, timeout=120)
