"""docs/api.md has every public name, with its true signature."""

import inspect
import re
from pathlib import Path
from typing import Never

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb import layers, mcore, recipes, torchrec
from megatron_dynemb.nn.table_base import TableBase

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
PACKAGES = {"de": de, "layers": layers, "mcore": mcore, "recipes": recipes, "torchrec": torchrec}
CLASSES = {
    "table": de.Table,
    "embedding": de.Embedding,
    "bag": de.EmbeddingBag,
    "collection": de.EmbeddingCollection,
    "memory": layers.NgramMemory,
    "optimizer": de.EmbeddingOptimizer,
    "recommender": recipes.Recommender,
    "ranker": recipes.Ranker,
}
OWNERS = PACKAGES | CLASSES
MENTIONS = re.findall(rf"`({'|'.join(OWNERS)})\.(\w+)(\([^`]*\))?`", PAGE)
# torch puts a wrapped `step` on a class with its first instance.
TORCHS = {"extra_repr", "named_modules", "named_parameters", "step"}
NEVER_CALLED = {"PrefetchHandle", "SaveHandle", "TableError", "TableStats"}


def _public(owner):
    if owner in PACKAGES:
        return set(PACKAGES[owner].__all__)
    ours = [CLASSES[owner], *([TableBase] if owner == "table" else [])]
    return {name for kind in ours for name in vars(kind) if name[0] != "_"} - TORCHS


@pytest.mark.parametrize("owner", OWNERS)
def test_the_page_names_all_that_is_public_and_nothing_else(owner):
    assert {name for its, name, _ in MENTIONS if its == owner} == _public(owner)


def _parameters(function):
    return [
        (p.name, p.kind, p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and p.annotation is not Never  # which only catches a mistake
    ]


@pytest.mark.parametrize("owner", OWNERS)
def test_every_signature_is_given_and_true(owner):
    given = set()
    for name, text in ((name, text) for its, name, text in MENTIONS if its == owner and text):
        # A last "..." stands for arguments that are Megatron's, and vary with its version.
        listed = text[1:-1].removesuffix(", ...")
        written = _parameters(eval(f"lambda {listed}: None", {"de": de, "torch": torch}))
        actual = _parameters(getattr(OWNERS[owner], name))
        assert written == (actual if listed == text[1:-1] else actual[: len(written)]), name
        given.add(name)
    assert given == {
        n for n in _public(owner) - NEVER_CALLED if callable(getattr(OWNERS[owner], n))
    }
