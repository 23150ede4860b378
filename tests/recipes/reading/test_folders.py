"""A folder is one log."""

import gzip

from tests.recipes.reading.samples import events, refusal


def test_files_of_any_kind_in_natural_order(file):
    file({"userId": [1], "itemId": [10], "ts": [5]}, "log/part-10")
    file(gzip.compress(b"time;item;user\n5;9;1\n"), "log/part-9.csv.gz")
    file("user,item,time\n", "log/part-11.csv")
    file("", "log/part-12.csv")
    for name in ("_SUCCESS", "README.txt", ".part-9.crc", "notes.md", "_temporary/0.csv"):
        file("not a table", f"log/{name}")
    path = file("user\titem\ttime\n1\t8\t5\n", "log/2023/old.log").parents[1]
    assert [item for _, item, _ in events(path)] == ["8", "9", "10"]


def test_columns_in_the_names_of_folders(file):
    file({"user": [1], "item": [2]}, "log/date=1970-01-02/0.parquet")
    path = file({"user": [3], "item": [4]}, "log/date=1970-01-01 00%3A01/0.parquet").parents[1]
    assert events(path) == [("3", "4", 60), ("1", "2", 86400)]


def test_faults_name_their_own_file(file):
    path = file("user,item,time\n1,2,5\n", "log/a.csv").parent
    file("user,item,time\n1,2,5\n1,1.2e+18,5\n", "log/b.csv")
    assert refusal(path).startswith("log/b.csv, line 3, column 'item'")
    file("item,price\n2,5\n", "log/b.csv")
    assert refusal(path).startswith("log/b.csv, line 1: found no user column")


def test_nothing_to_read(file, tmp_path):
    assert refusal(tmp_path / "gone") == "gone: there is no such file or folder"
    assert refusal(file("", "log/_SUCCESS").parent) == "log: the folder has no data files"
