"""What each column is taken for, in any format."""

import gzip
import json
import re

import numpy as np
import pytest

import megatron_dynemb as de
from megatron_dynemb.recipes.ranking.config import DlrmRankConfig
from megatron_dynemb.recipes.ranking.data import examples as examples_module
from megatron_dynemb.recipes.ranking.data.preparing import read
from megatron_dynemb.recipes.run.settings import RecipeError
from tests.recipes.ranking import impressions
from tests.recipes.reading.samples import written

COLUMNS = {
    "click": [1, 0, 0],
    "ad_id": [7, 8, 7],
    "price": [1.5, None, -20.0],
    "site": ["a", "7", None],
    "words": [["x", "y"], [], ["y"]],
}
CSV = "click,ad_id,price,site,words\n1,7,1.5,a,x|y\n0,8,,7,\n0,7,-20,,y\n"
SAME = {
    "parquet": COLUMNS,
    "json lines": "\n".join(json.dumps({n: c[at] for n, c in COLUMNS.items()}) for at in range(3)),
    "spreadsheet": "Report;;;;\n\n" + CSV.replace(",", ";").replace("1.5", "1,5") + ";;;;\n",
    "pandas": CSV.replace("x|y", "\"['x', 'y']\"")
    .replace(",7,1", ",7.0,1")
    .replace(",,7,", ",nan,7,[]"),
    "gzip": gzip.compress(CSV.encode()),
}


def table_of(tmp_path, content, **settings):
    return read(DlrmRankConfig(data=str(written(tmp_path / "table", content)), **settings))


def lists_of(examples, at=0):
    places = zip(examples.starts_NJ[:, at], examples.lengths_NJ[:, at], strict=True)
    return [examples.listed_V[start : start + length].tolist() for start, length in places]


def keys(*ids):
    return de.hash_keys(ids).tolist()


@pytest.mark.parametrize("content", [CSV, *SAME.values()], ids=["csv", *SAME])
def test_kinds_are_inferred_alike_in_every_format(tmp_path, content):
    table = table_of(tmp_path, content)
    assert (
        table.schema.in_words()
        == "Labels: click\nNumbers: price\nIds: ad_id, site\nLists of ids: words"
    )
    assert table.examples.labels_NL.tolist() == [[True], [False], [False]]
    assert table.examples.ids_NK.T.tolist() == [[7, 8, 7], keys("a", "7", "")]
    np.testing.assert_allclose(table.examples.numbers_NF[:, 0], [1, np.nan, -1], rtol=1e-6)
    assert lists_of(table.examples) == [keys("x", "y"), [], keys("y")]


@pytest.mark.parametrize("header", [True, False])
def test_flags_name_columns_by_name_position_or_range(tmp_path, header):
    flags = {"number_columns": "2-3", "list_columns": "site" if header else "4"}
    content = CSV if header else CSV.partition("\n")[2]
    table = table_of(tmp_path, content, label_column="1", ignore_columns="others", **flags)
    names = [*COLUMNS] if header else [*"12345"]
    schema = table.schema
    assert ([*schema.numbers], schema.ids, schema.lists, schema.ignored) == (
        names[1:3],
        [],
        names[3:4],
        names[4:],
    )
    assert len(table.examples) == 3


@pytest.mark.parametrize(("separator", "form"), [("\t", "{}"), (",", "{}"), (";", '"{}"')])
def test_criteos_format_needs_no_flag_and_its_ids_are_no_floats(tmp_path, separator, form):
    ids = ["0012e345", "", "00000007", "12345678", *["a9b8c7d6"] * 21, ""]
    rows = ([label, "5.0", "", *["-1"] * 11, *ids] for label in "10")
    table = table_of(tmp_path, "\n".join(separator.join(map(form.format, row)) for row in rows))
    assert (len(table.schema.numbers), table.schema.ids[-1]) == (13, "C26")
    assert table.examples.ids_NK.tolist() == [keys(*ids)] * 2
    assert table.examples.labels_NL.tolist() == [[True], [False]]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1,234.5", 1234.5),
        ("-1,234,567", -1234567),
        ("1.234,5", 1234.5),
        ("1 234,5", 1234.5),
        ("1\u202f234", 1234),
        ("1'234.5", 1234.5),
    ],
)
def test_marks_between_thousands_leave_a_number_a_number(tmp_path, text, value):
    found = table_of(tmp_path, f'click,price\n1,"{text}"\n0,0\n').schema.numbers
    assert found["price"][0] == pytest.approx(np.sign(value) * np.log1p(abs(value)) / 2)


@pytest.mark.parametrize("index", ["", "Unnamed: 0", "__index_level_0__"])
def test_an_index_is_no_feature_and_booleans_have_one_spelling(tmp_path, index):
    table = table_of(tmp_path, f"{index},click,new,same\n0,1,True,4\n1,0,FALSE,4\n")
    assert table.schema.features == ["same", "new"] and table.schema.numbers["same"][1] == 1
    assert table.examples.ids_NK[:, 0].tolist() == keys("true", "false")


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("1,5,1,7\n0,2,2,2\n1,5,1,7\n", {"label_column": "1"}),
        ("a,5\na,1\nb,4\n", {"item_column": "1", "action_column": "2", "positive": ">=4"}),
        ("buy,a\nview,a\nbuy,b\n", {"label_column": "1=buy"}),
    ],
)
def test_no_row_of_a_file_with_no_header_is_lost(tmp_path, content, settings):
    assert table_of(tmp_path, content, **settings).examples.labels_NL[:, 0].tolist() == [1, 0, 1]


def test_labels_have_rules_and_no_other_outcome_is_a_feature(tmp_path):
    content = "user,event,rating,liked,x\nu,Buy,5,1,1\nu,view,2,0,2\nu,cart,4,0,3\n"
    table = table_of(tmp_path, content, label_column="event=buy|cart, rating>4", ignore_columns="x")
    assert table.examples.labels_NL.tolist() == [[True, True], [False, False], [True, False]]
    assert [label.name for label in table.schema.labels] == ["event=buy|cart", "rating>4"]
    assert table.schema.features == []
    by_action = table_of(tmp_path, "user,rating,x\nu,5,1\nu,4,1\nu,1,1\n", positive=">=4")
    assert by_action.examples.labels_NL[:, 0].tolist() == [True, True, False]
    assert len({*by_action.examples.outcomes_N}) == 3 and by_action.schema.features == ["x"]


def test_files_are_sorted_by_time_with_their_lists(tmp_path, monkeypatch):
    monkeypatch.setattr(examples_module, "_ROWS_TO_SORT", 8)
    log = impressions.impressions(60)
    (folder := tmp_path / "parts").mkdir()
    parts = [log[at::3] for at in range(3)]
    for at, part in enumerate(parts):
        impressions.written(part, folder / f"{at}.csv")
    examples = read(DlrmRankConfig(data=str(folder))).examples
    expected = sorted((row for part in parts for row in part), key=lambda row: row["time"])
    assert examples.items_N.tolist() == keys(*(row["item"] for row in expected))
    assert lists_of(examples) == [keys(*filter(None, row["tags"].split("|"))) for row in expected]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("a,b\n1,2\n", {}, "found no label among 'a', 'b'"),
        ("click,shown_at\n1,5\n", {}, "the column 'shown_at' could be the time"),
        ("click,day\n1,2024-01-31\n", {}, "the column 'day' could be the time"),
        ("event\nview\n", {"label_column": "event!=view"}, "list the positive values"),
        ("click,b\n" + "1,2\n" * 10 + "1,$5\n", {}, "line 12, column 'b': '$5' is not a number"),
        *(
            (f"click,b\n1,{cell}\n", {}, f"line 2, column 'b': '{cell}' is not a")
            for cell in ("$5", "2.5 kg", "15%", "#DIV/0!", "inf")
        ),
        ("click,b\n", {}, "found no examples"),
        ("click,b\n1,2\n3,2\n", {}, "line 3, column 'click': '3' is neither 0 nor 1"),
        ("click,b,b\n1,2,3\n", {}, "two columns are called 'b'"),
        (CSV, {"number_columns": "site"}, "line 2, column 'site': 'a' is not a number"),
        (CSV, {"id_columns": "sight"}, "found no column 'sight'"),
        (CSV, {"id_columns": "click"}, "'click' is in --id-columns, and has another use"),
        (CSV, {"label_column": "click,1"}, "each only once"),
        ('click,b\n1,"1,234"\n', {"number_columns": "b"}, "could have thousands or decimals"),
        ("click,b\n1,inf\n", {"number_columns": "b"}, "'inf' is not a finite number"),
        ("click,user\n1,a\n1,\n", {}, "line 3, column 'user': the user is missing"),
        (COLUMNS, {"id_columns": "words"}, "column 'words': the feature holds list"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_with_its_place(tmp_path, content, settings, message):
    with pytest.raises(RecipeError, match=re.escape(message)):
        table_of(tmp_path, content, **settings)
