"""Names and categories, MovieLens and RecBole, and the catalog that a run keeps."""

import re
from pathlib import Path

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.recipes.logs import Catalog, Columns, LogError, read_log
from tests.recipes.reading.samples import events, refusal

NAMES = ['"Café" Movie, The (1999)', "Tea: Part 2 (2001)", None]
GENRES = [{"Comedy", "Sci-Fi"}, {"Comedy"}, set()]
RATINGS = "1::10::5::900000000\n1::20::3::900000060\n2::30::4::900000000\n"
FOLDERS = {
    "ml-1m": {
        "ratings.dat": RATINGS,
        "movies.dat": (
            f"10::{NAMES[0]}::Comedy|Sci-Fi\n40::Unrated (2000)::Drama\n20::{NAMES[1]}::Comedy\n"
        ).encode("latin-1"),
        "users.dat": "1::F::1::10::48067\n",
    },
    "ml-latest": {
        "ratings.csv": "userId,movieId,rating,timestamp\n" + RATINGS.replace("::", ","),
        "movies.csv": 'movieId,title,genres\n10,"""Café"" Movie, The (1999)",Sci-Fi|Comedy\n'
        f"20,{NAMES[1]},Comedy\n30,,(no genres listed)\n",
        "tags.csv": "userId,movieId,tag,timestamp\n1,10,fun,900000000\n",
    },
    "recbole": {
        "shop.inter": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
        + RATINGS.replace("::", "\t").replace("\n", ".0\n"),
        "shop.item": "item_id:token\tmovie_title:token_seq\tclass:token_seq\n"
        f'10\t"""Café"" Movie, The (1999)"\tComedy Sci-Fi\n20\t{NAMES[1]}\tComedy\n',
        "shop.user": "user_id:token\tage:token\n1\t24\n",
    },
}


def categories_of(catalog, items):
    keys, offsets = catalog.categories_of(items)
    words = catalog.categories.ids.take(catalog.categories.rows(keys)).to_pylist()
    assert de.hash_keys(words).tolist() == keys.tolist()
    bags = [words[offsets[i] : offsets[i + 1]] for i in range(len(items))]
    assert all(len(set(bag)) == len(bag) for bag in bags)
    return [set(bag) for bag in bags]


@pytest.mark.parametrize("name", FOLDERS)
def test_public_data_sets_as_they_are(file, name):
    first, *_ = [file(content, f"{name}/{part}") for part, content in FOLDERS[name].items()]
    for path in (first, first.parent):
        assert events(path) == [("1", "10", 9e8), ("1", "20", 9e8 + 60), ("2", "30", 9e8)]
        log = read_log(path)
        assert log.actions.tolist() == [5, 3, 4]
        assert log.catalog.item_names(log.items) == NAMES
        assert categories_of(log.catalog, log.items) == GENRES
    assert read_log(first, Columns(name="", category="")).catalog.item_names([10]) == [None]


def test_movielens_100k(file):
    file("10|Café (1999)|01-Jan-1999||0|1\n".encode("latin-1"), "u.item")
    log = read_log(file(RATINGS.replace("::", "\t"), "u.data"))
    assert log.catalog.item_names(log.items) == ["Café (1999)", None, None]


def test_an_item_takes_the_first_value_that_the_log_has(file):
    rows = "1,a,5,,\n1,b,5,Tea,hot | tea|hot\n1,a,5,Milk,\n1,a,5,Old milk,cold\n1,c,5,,\n"
    log = read_log(file("user,item,time,title,category\n" + rows))
    items = de.hash_keys(["a", "b", "c"])
    assert log.catalog.item_names(items) == ["Milk", "Tea", None]
    assert categories_of(log.catalog, items) == [{"cold"}, {"hot", "tea"}, set()]


def test_lists_of_categories_in_parquet(file):
    log = read_log(file({"user": [1, 1], "item": [2, 3], "ts": [5, 5], "genres": [[7, 8], None]}))
    assert categories_of(log.catalog, [2, 3]) == [{"7", "8"}, set()]


def test_the_name_of_a_user_is_not_taken_for_the_items(file):
    path = file("user,item,time,name\n" + "".join(f"{u},9,5,Ann {u}\n" for u in range(8)))
    assert read_log(path).catalog.item_names([9]) == [None]
    assert "name" not in read_log(path).columns
    assert read_log(path, Columns(name="name")).catalog.item_names([9]) == ["Ann 0"]


def test_a_file_of_items(file):
    path = file("user,code,time\n1,007,5\n1,7,5\n", "shop/sales.csv").parent
    items = file({"product_id": [1, 2], "code": ["7", "007"], "label": ["b", "a"]}, "shop/goods")
    log = read_log(path, Columns(item="code", name="label"), items=items)
    assert log.catalog.item_names(log.items) == ["a", "b"]
    said = refusal(path, items=items, item="code", name="lable")
    assert said.startswith("shop/goods: found no column 'lable' for the name")
    file("item,title\n99,x\n", "shop/goods")
    assert "found no name or category of any item" in refusal(path, items=items, item="code")


def test_a_saved_catalog_needs_no_log(file, tmp_path):
    path = file("user,item,time,event,title,genre\nann,007,5,buy,Tea,a|b\n42,7,6,view,,\n")
    log = read_log(path)
    log.catalog.save(tmp_path / "catalog")
    path.unlink()
    catalog = Catalog.load(tmp_path / "catalog")
    assert [catalog.user_key(" ann"), catalog.user_key("42")] == log.users.tolist()
    assert [catalog.item_key("007"), catalog.item_key("7")] == log.items.tolist()
    assert catalog.item_ids(torch.from_numpy(log.items)) == ["007", "7"]
    assert catalog.item_names(log.items) == ["Tea", None]
    assert categories_of(catalog, log.items) == [{"a", "b"}, set()]
    assert sorted(catalog.actions.ids.to_pylist()) == ["buy", "view"]
    for unknown in ("042", str(log.users[0])):
        with pytest.raises(LogError, match=f"the log has no user '{unknown}'"):
            catalog.user_key(unknown)
    with pytest.raises(LogError, match="no item of the log has the key 8"):
        catalog.item_ids([7, 8])


@pytest.mark.parametrize("content", ["text", {"key": [1]}])
def test_another_file_is_no_catalog(file, content):
    with pytest.raises(LogError, match=r"log\.csv: .*catalog"):
        Catalog.load(file(content))


def test_the_manuals_example(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "data.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("sales.csv").write_text(re.search(r"```csv\n(.*?)```", page, re.DOTALL)[1])
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "assert" in code
    exec(code, {})
