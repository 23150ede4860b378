"""A small shop's log, as plain lists and as the CSV file that the recipe reads."""

import random
from typing import NamedTuple

ITEMS = [f"sku-{number}" for number in range(30)]
CATEGORIES = {item: ["red", "round", "ripe"][n % 2 : n % 4] for n, item in enumerate(ITEMS)}
SMALL = "--dim 8 --max-length 5 --negatives 6 --batch-size 8 --lr 0.02 --table-lr 0.03"


class Basket(NamedTuple):
    seconds: int
    actions: dict
    """What was done with each item."""


def random_shop(lengths, seed=0):
    """Each user's baskets. The gaps in time grow from minutes to days."""
    rng = random.Random(seed)

    def basket(user, t):
        items = rng.sample(ITEMS, rng.randint(1, 4))
        seconds = 1_600_000_000 + 100 * (user + 1) * t**4
        return Basket(seconds, {item: rng.choice(["view", "buy"]) for item in items})

    return {f"u{user}": [basket(user, t) for t in range(n)] for user, n in enumerate(lengths)}


def name_of(item):
    return f"Fruit no. {ITEMS.index(item)}"


def written(shop, path):
    lines = ["user_id,item_id,timestamp,action,category,title"]
    for user, baskets in shop.items():
        for seconds, actions in baskets:
            for item, action in actions.items():
                side = f"{'|'.join(CATEGORIES[item])},{name_of(item)}"
                lines.append(f"{user},{item},{seconds},{action},{side}")
    path.write_text("\n".join(lines) + "\n")
    return path
