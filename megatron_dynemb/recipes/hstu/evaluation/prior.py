"""Turns co-visitation's votes into what they add to the model's logits, and stores its counts."""

import zipfile
from pathlib import Path

import numpy as np

from megatron_dynemb.files import Location, replacing
from megatron_dynemb.recipes import disk_arrays
from megatron_dynemb.recipes.arrays import Ints, owners_of
from megatron_dynemb.recipes.hstu.batches import Prior
from megatron_dynemb.recipes.hstu.evaluation.covisitation import CoVisitation, Votes
from megatron_dynemb.recipes.prefixes import Prefixes
from megatron_dynemb.recipes.run.cache import Cache
from megatron_dynemb.recipes.run.folder import read_json, write_json
from megatron_dynemb.recipes.run.recipe import fingerprint_of
from megatron_dynemb.recipes.run.settings import RecipeError

CANDIDATES = 100
WEIGHTS = 0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0
"""Those that validation chooses from."""
_SCALE = 0.1
_WEIGHT, _COUNTS = "prior.json", "covisitation.npz"


def prior_of(votes: Votes) -> Prior:
    """An item that is no candidate gets nothing, so the best of all items are easy to find."""
    votes = votes.first(CANDIDATES)
    bonuses = np.log1p(votes.votes / _SCALE)
    return Prior(histories=owners_of(votes.sizes), items=votes.items, bonuses=bonuses)


def cached(history: Prefixes, keys: Ints, cache: Cache) -> CoVisitation:
    """One rank counts, and all map the result. `cache` must be that of these baskets."""

    def write(folder: Path) -> None:
        disk_arrays.save_folder(folder, vars(CoVisitation.count(history, keys)))

    folder = cache.entry("covisitation", fingerprint_of(history.lengths), write)
    return CoVisitation(**disk_arrays.map_folder(folder))


def export(weight: float, counts: CoVisitation | None, folder: Location) -> None:
    write_json(folder / _WEIGHT, {"version": 1, "weight": weight})
    if counts is not None:
        with replacing(folder / _COUNTS) as draft:
            disk_arrays.save_npz(draft, vars(counts))


def exported_weight(folder: Location) -> float:
    weight = read_json(folder / _WEIGHT, version=1).get("weight")
    if not isinstance(weight, int | float):
        raise RecipeError(f"{str(folder / _WEIGHT)!r} is damaged: it has no weight")
    return weight


def exported_counts(folder: Location) -> CoVisitation | None:
    try:
        with (folder / _COUNTS).open("rb") as file:
            return CoVisitation(**disk_arrays.load_npz(file))
    except FileNotFoundError:
        return None
    except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise RecipeError(f"cannot read {str(folder / _COUNTS)!r}: {error}") from None
