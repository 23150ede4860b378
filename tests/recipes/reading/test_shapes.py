"""Logs with labels, with no times, with a history or a list in each row, and as JSON lines."""

import gzip

import pytest

from megatron_dynemb.recipes import disk_arrays
from megatron_dynemb.recipes.logs import Columns, LogError, read_log
from tests.recipes.reading.samples import events, refusal
from tests.recipes.reading.test_items import categories_of


def pairs(path, **options):
    return " ".join(f"{user}:{item}" for user, item, _ in events(path, **options))


def shown(*labels, column="clicked"):
    rows = (f'u,{item},5,"{label}"\n' for item, label in zip("abcd", labels, strict=False))
    return f"user,item,time,{column}\n" + "".join(rows)


@pytest.mark.parametrize(
    ("labels", "positive"),
    [
        (["1", "0", "", "1.0"], None),
        (["1.000e+00", "0E+00", "", "1E+00"], None),
        (["4.5e+00", "3.9e+00", "", "1.0e+01"], ">=4"),
        (["TRUE", "false", "No", "y"], None),
        (["Buy", "view", "", "cart"], "buy, CART"),
        (["4", "3.5", "NULL", "4,5"], ">=4"),
        (["1", "2", "", "-3"], "< 2"),
    ],
)
def test_only_positive_rows_are_events(file, labels, positive):
    path = file(shown(*labels))
    assert pairs(path, label="clicked", positive=positive) == "u:a u:d"
    log = read_log(path, Columns(label=4, positive=positive))
    assert (log.negatives, log.warnings, len(log.catalog.items.keys)) == (2, (), 2)


def test_actions_can_be_positive_and_stay_actions(file):
    log = read_log(
        file(shown("buy", "view", "cart", column="event")), Columns(positive="buy,cart,by")
    )
    assert log.catalog.item_ids(log.items) == ["a", "c"] and len(set(log.actions)) == 2
    assert log.warnings == ("no row has the positive value 'by'",)


def test_a_label_that_is_not_used_gets_a_warning(file):
    log = read_log(file(shown(1, 0, column="Is_Click")))
    assert len(log) == 2 and "the column 'Is_Click' looks like a label" in log.warnings[0]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([1, 5], {"label": "clicked"}, "line 3, column 'clicked': '5' is neither 0 nor 1"),
        ([4, "good"], {"label": 4, "positive": ">3"}, "'good' is no number to compare with >3"),
        (["a", "b"], {"label": 4, "positive": "c"}, "2 rows is positive. They have 'a', 'b'"),
        ([1], {"positive": "1"}, "found no action column"),
    ],
)
def test_labels_that_do_not_fit(file, labels, options, message):
    assert message in refusal(file(shown(*labels)), **options)


@pytest.mark.parametrize("rule", [">=", "a,,b", ">four"])
def test_a_rule_that_is_none(file, rule):
    with pytest.raises(LogError, match="positive values are a list"):
        read_log(file(shown(1)), Columns(label=4, positive=rule))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("1 10\n2 11\n1 9\n", {}),
        ("Pairs,\n1,10\n\n2,11\n1,9\n", {}),
        ("item;user\n10;1\n11;2\n9;1\n", {}),
        ("user,item,rating\n1,10,5\n2,11,5\n1,9,5\n", {}),
        ("who,what\n1,10\n2,11\n1,9\n", {"user": 1, "item": 2}),
        ("user,item,time\n1,10,9\n2,11,8\n1,9,7\n", {"time": ""}),
        ("10 x 1\n11 x 2\n9 x 1\n", {"user": 3, "item": 1, "time": ""}),
        ({"user": [1, 2, 1], "item": [10, 11, 9]}, {}),
    ],
)
def test_without_times_the_order_of_the_file_counts(file, content, options):
    assert events(file(content), **options) == [("1", "10", 0), ("2", "11", 1), ("1", "9", 2)]


def test_a_column_that_could_be_the_time_is_not_passed_over(file):
    assert "or say that there are no times" in refusal(file("user,item,when\n1,2,3\n"))
    file("user,item\n1,2\n", "logs/a.csv")
    said = refusal(file("user,item,time\n1,2,3\n", "logs/b.csv").parent)
    assert said == "logs/a.csv: it has no time column, unlike logs/b.csv"


@pytest.mark.parametrize(
    ("content", "shape"),
    [
        ("1 7 8\n2 8 9 7\n\n3 9\n", None),
        ("1,7,8,\r\n2,8,9,7\r\n,,,\r\n3,9,,\r\n", None),
        ("1\t7,8\n2\t8,9,7\n3\t9\n", None),
        ('Sessions\nuser_id,items\n1,"[7, 8]"\n2,"[8, 9, 7]"\n3,[9]\n4,[]\n', "histories"),
    ],
)
def test_a_history_on_each_line(file, content, shape):
    assert pairs(file(content), shape=shape) == "1:7 1:8 2:8 2:9 2:7 3:9"


def test_a_file_that_could_have_either_shape_needs_to_be_told(file):
    path = file("1 7 8\n2 8 9\n")
    assert "give the shape: histories" in refusal(path)
    assert pairs(path, shape="histories") == "1:7 1:8 2:8 2:9"
    assert pairs(path, user=1, item=2, time=3) == "1:7 2:8"
    assert "found no user column" in refusal(file("1 7 8\n2 8 9 7\n3 9\n"), shape="events")
    assert "line 1: it has both spaces" in refusal(file("u,green tea,jam\n"), shape="histories")
    assert "so no time column" in refusal(path, shape="histories", time=3)


LINES = (
    '{"user_id": "u", "parent_asin": 12345678901234567890123, "ts": 5, "text": {"a": "\\"\\n"}}\n'
    '\n{"parent_asin": "007", "user_id": 7, "ts": 6.5, "genres": ["a", "b"]}\n'
)


@pytest.mark.parametrize("content", [LINES, gzip.compress(LINES.encode()), LINES.encode("utf-16")])
def test_json_lines_keep_their_ids_exact(file, content):
    assert events(file(content)) == [("u", "12345678901234567890123", 5), ("7", "007", 6.5)]
    log = read_log(file(content))
    assert categories_of(log.catalog, log.items) == [set(), {"a", "b"}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"user_id": 1,', "line 4: expected one whole JSON object"),
        ("[" * 100_000, "line 4: expected one whole JSON object"),
        ('{"user_id": 1, "ts": 3}', "line 4, column 'parent_asin': the item is missing"),
        (
            '{"user_id": {}, "parent_asin": 1, "ts": 3}',
            "line 4, column 'user_id': expected a value",
        ),
    ],
    ids=["cut", "deep", "missing", "nested"],
)
def test_a_bad_json_line_is_named(file, line, message):
    assert message in refusal(file(LINES + line))


def test_a_list_of_items_in_a_cell_is_many_events(file):
    rows = {"session_id": [1, 2, 3, 4], "item_id": [[10, 11], None, [], [12]]}
    path = file(rows | {"timestamp": [[5, 6], None, [], [7]]})
    assert events(path) == [("1", "10", 5), ("1", "11", 6), ("4", "12", 7)]
    assert [time for *_, time in events(file(rows | {"timestamp": [5, 6, 7, 8]}))] == [5, 5, 8]
    assert pairs(file(rows)) == "1:10 1:11 4:12"
    assert pairs(file('{"user": 1, "items": [10, "a"], "timestamps": [5, 6]}')) == "1:10 1:a"
    assert "found no item column" in refusal(file('user,items,time\n1,"[2, 3]",5\n'))
    uneven = file(rows | {"timestamp": [[5, 6], None, [], [7, 8]]})
    assert "row 4: the lists in 'timestamp' and 'item_id' differ in length" in refusal(uneven)
    assert "row 4, column 'timestamp'" in refusal(file(rows | {"timestamp": [*"567", "soon"]}))


def test_categories_in_two_letter_cases_are_one(file):
    path = file("user,item,time,category\nu,rye,5,Bakery\nu,bun,6,BAKERY|bakery\n")
    log = read_log(path)
    assert categories_of(log.catalog, log.items) in ([{"Bakery"}] * 2, [{"BAKERY"}] * 2)
    log = read_log(path, Columns(merge_categories=False))
    assert categories_of(log.catalog, log.items) == [{"Bakery"}, {"BAKERY", "bakery"}]


def test_blocks_of_any_size_give_the_same_log(file, monkeypatch):
    times = [1_700_000_000, "2024-01-31 10:00", "31/01/2024"]
    rows = (f"{n % 7},{n % 5},{times[n % 3]},{'' if n < 9 else n % 5}x" for n in range(40))
    path = file("\n".join(["user,item,time,title", *rows]).replace(",x", ","))
    expected = events(path)
    monkeypatch.setattr(disk_arrays, "BLOCK_BYTES", 24)
    assert events(path) == expected
    assert read_log(path).catalog.item_names(range(5)) == [f"{n}x" for n in range(5)]
