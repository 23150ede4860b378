"""Files that the release wrote, and that every later release must open.

Each archive in `version_1` also has `expected.json`, with what the writing process held in memory.
An archive is never written anew. A new format gets a test module with a function `write`, and

    python -m tests.release.stored FORMAT FOLDER

runs that in an empty folder, whose path may enter the files, and packs it.
"""

import importlib
import json
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import megatron_dynemb as de

ARCHIVES = Path(__file__).with_name("version_1")


def unpack(name, folder):
    """Returns what `expected.json` holds."""
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


def contents(*modules):
    """This rank's rows by table and key, each followed by its score if the table keeps scores."""
    found = {}
    for table in {t.name: t for m in modules for t in m.modules() if type(t) is de.Table}.values():
        parts = list(table.local_rows())
        keys = torch.cat([each for each, _ in parts] or [torch.empty(0, dtype=torch.int64)])
        rows = [row for _, each in parts for row in each.tolist()]
        scores = table.scores(keys)[:, None].tolist() if table.name == "items" else [[]] * len(keys)
        for key, row, score in zip(keys.tolist(), rows, scores, strict=True):
            found[f"{table.name} {key}"] = row + score
    return found


def joined(ranks_contents):
    return {key: row for each in ranks_contents for key, row in each.items()}


def roughly(rows):
    """For rows that have trained through dense layers, whose rounding is up to torch."""
    return {key: pytest.approx(row, rel=1e-4, abs=1e-5) for key, row in rows.items()}


def _without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def pack(name, folder):
    folder.mkdir()
    expected = importlib.import_module(f"tests.release.test_stored_{name}").write(folder)
    (folder / "expected.json").write_text(json.dumps(expected))
    with tarfile.open(ARCHIVES / f"{name}.tar.xz", "x:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name, filter=_without_owner)


if __name__ == "__main__":
    pack(sys.argv[1], Path(sys.argv[2]))
