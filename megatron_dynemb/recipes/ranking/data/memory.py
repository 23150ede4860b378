"""What a ranker knows besides an example: its user's history and its item's categories."""

import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from megatron_dynemb.files import Location, replacing
from megatron_dynemb.recipes import disk_arrays
from megatron_dynemb.recipes.arrays import Ints, find
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.log_flags import log_errors
from megatron_dynemb.recipes.logs import Catalog
from megatron_dynemb.recipes.prefixes import baskets_before
from megatron_dynemb.recipes.ranking.data.schema import Label, Schema
from megatron_dynemb.recipes.run.folder import read_json, write_json
from megatron_dynemb.recipes.run.settings import RecipeError

_ABOUT, _HISTORIES, _CATALOG = "schema.json", "histories", "catalog.parquet"
_LASTS = "last_second", "last_learned", "last_read"


@dataclass(frozen=True, kw_only=True)
class Memory:
    schema: Schema
    histories: Baskets | None
    """Each event is a basket, and its action is its outcome. None without a column of users."""
    catalog: Catalog | None
    """From the file of items, if that has categories."""
    last_second: int
    last_learned: int
    """Examples after this second are in the histories, but were held out from training."""
    last_read: tuple[int, str]
    """The number and a fingerprint of the examples in the last log, if it had no times."""

    def earlier(self, users_N: Ints, seconds_N: Ints) -> tuple[Ints, Ints]:
        """Returns where each user's events begin, and how many are from before that second."""
        assert self.histories is not None
        numbers_N, counts_N = find(self.histories.user_keys, users_N), np.zeros_like(users_N)
        known = numbers_N >= 0
        counts_N[known] = baskets_before(self.histories, numbers_N[known], seconds_N[known])
        return self.histories.user_offsets[numbers_N] * known, counts_N

    def categories_of(self, items_N: Ints) -> tuple[Ints, Ints]:
        """Returns the items' categories, and how many each has."""
        assert self.catalog is not None
        known, lengths_N = self.catalog.items.rows(items_N) >= 0, np.zeros_like(items_N)
        keys, offsets = self.catalog.categories_of(items_N[known])
        lengths_N[known] = np.diff(offsets)
        return keys, lengths_N

    def export(self, folder: Location) -> None:
        self._write_all_but_histories(folder)
        if self.histories is not None:
            with replacing(folder / f"{_HISTORIES}.npz") as draft:
                disk_arrays.save_npz(draft, vars(self.histories))

    def save_for_mapping(self, folder: Path) -> None:
        self._write_all_but_histories(folder)
        if self.histories is not None:
            disk_arrays.save_folder(folder / _HISTORIES, vars(self.histories))

    @classmethod
    def load(cls, folder: Location) -> "Memory":
        """Opens an export, or maps what `save_for_mapping` wrote."""
        about = read_json(folder / _ABOUT, version=1)
        try:
            labels = [Label(**each) for each in about["schema"]["labels"]]
            schema, histories = Schema(**about["schema"] | {"labels": labels}), None
            if isinstance(folder, Path) and (folder / _HISTORIES).is_dir():
                histories = Baskets(**disk_arrays.map_folder(folder / _HISTORIES))
            elif "user" in schema.roles:
                with (folder / f"{_HISTORIES}.npz").open("rb") as file:
                    histories = Baskets(**disk_arrays.load_npz(file))
            with log_errors():
                catalog = Catalog.load(folder / _CATALOG) if about["has_categories"] else None
            lasts = {name: about[name] for name in _LASTS}
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            problem = f"cannot read {_ABOUT} or {_HISTORIES}.npz in {str(folder)!r}"
            raise RecipeError(f"{problem}: {error}") from None
        return cls(schema=schema, histories=histories, catalog=catalog, **lasts)

    def _write_all_but_histories(self, folder: Location) -> None:
        about = {"version": 1, "schema": asdict(self.schema)} | {
            n: getattr(self, n) for n in _LASTS
        }
        write_json(folder / _ABOUT, about | {"has_categories": self.catalog is not None})
        if self.catalog is not None:
            self.catalog.save(folder / _CATALOG)
