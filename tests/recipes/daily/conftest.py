from typing import NamedTuple

import pytest

from tests.recipes.daily.days import FIRST, FLAGS, SECOND, THIRD
from tests.recipes.shop import written


class Days(NamedTuple):
    folder: object
    printed: str
    """By the first update."""


@pytest.fixture(scope="package")
def days(train, tmp_path_factory):
    """The logs 0.csv to 2.csv, and the runs 0 to 2, each of which goes on from the one before."""
    folder = tmp_path_factory.mktemp("days")
    for day, shop in enumerate([FIRST, SECOND, THIRD]):
        written(shop, folder / f"{day}.csv")
    outcomes = [
        train(f"--data {folder}/0.csv {FLAGS} --steps 6 --holdout none --out {folder}/0"),
        train(f"--init-from {folder}/0 --data {folder}/1.csv --log-interval 1 --out {folder}/1"),
        train(f"--init-from {folder}/1 --data {folder}/2.csv --ranks 1 --out {folder}/2"),
    ]
    assert not any(result for each in outcomes for result in each.results)
    return Days(folder, outcomes[1].printed)
