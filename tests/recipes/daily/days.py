"""A shop on three days. Users and items come on the second and the third."""

import json

import torch

import megatron_dynemb as de
from megatron_dynemb.checkpoint import Checkpoint
from megatron_dynemb.checkpoint.exports.export_format import Export
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from tests.recipes.hstu.reference import Reference, ids_of
from tests.recipes.shop import ITEMS, SMALL, Basket, random_shop

FLAGS = f"{SMALL} --dropout 0 --ranks 2 --microbatches 1"
DAY, START = 86_400, 1_700_000_000
LATE_ITEMS = ITEMS[-3:]
NOBODY = ""


def _day(number, lengths, *, seed, items):
    """The baskets of a day are minutes apart."""
    shop = random_shop(lengths, seed)
    return {
        user: [
            Basket(
                START + number * DAY + 60 * t,
                {i: a for i, a in each.actions.items() if i in items} or {ITEMS[t]: "buy"},
            )
            for t, each in enumerate(baskets)
        ]
        for user, baskets in shop.items()
        if baskets
    }


FIRST = _day(0, [4, 9, 4, 5, 7] * 3, seed=0, items=ITEMS[:-3])
SECOND = _day(1, [0, 2, 0, 1, 3] * 3 + [3, 1], seed=1, items=ITEMS)
THIRD = _day(2, [1, 0, 0, 2, 0] * 3 + [0, 1, 2], seed=2, items=ITEMS)


def joined(*shops):
    users = dict.fromkeys(user for shop in shops for user in shop)
    return {user: [basket for shop in shops for basket in shop.get(user, [])] for user in users}


def stored(path, table, field="weights"):
    """A field of a checkpoint's or an export's table, by key."""
    checkpoint = Checkpoint(path)
    batches = (Export.within(checkpoint) or checkpoint).tables[table].batches("rows")
    return {
        k: v for b in batches for k, v in zip(b["keys"].tolist(), b[field].tolist(), strict=True)
    }


def key_of(text):
    return int(de.hash_keys([text]))


def reference_of(run, **changes):
    config = HSTUConfig(**json.loads((run / "config.json").read_text())["recipe"] | changes)
    ids = ids_of(joined(FIRST, SECOND, THIRD) | {NOBODY: []})
    tables = [de.Table(name, config.dim) for name in ids]
    de.load(torch.nn.ModuleList(tables), None, run / "checkpoint", dense=False)
    rows = {
        t.name: dict(zip(ids[t.name], t.read(de.hash_keys(ids[t.name])), strict=True))
        for t in tables
    }
    return Reference(config, torch.load(run / "export" / "dense.pt"), rows)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
