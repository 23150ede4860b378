"""Every user's baskets and the catalog, and their files in an export and in a cache."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

from megatron_dynemb.files import Location, replacing
from megatron_dynemb.recipes import disk_arrays
from megatron_dynemb.recipes.baskets import Baskets
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.tokens import Tokens
from megatron_dynemb.recipes.logs import Catalog, LogError
from megatron_dynemb.recipes.run.folder import read_json, write_json
from megatron_dynemb.recipes.run.recipe import fingerprint_of
from megatron_dynemb.recipes.run.settings import RecipeError

_BASKETS, _CATALOG, _ABOUT = "baskets.npz", "catalog.parquet", "log.json"


@dataclass(frozen=True, kw_only=True)
class Data:
    baskets: Baskets
    catalog: Catalog
    has_times: bool = True
    """Without times, the seconds are the events' places in the log."""

    @classmethod
    def from_export(cls, folder: Location) -> "Data":
        try:
            with (folder / _BASKETS).open("rb") as file:
                baskets = Baskets(**disk_arrays.load_npz(file))
            catalog = Catalog.load(folder / _CATALOG)
        except LogError as error:
            raise RecipeError(str(error)) from None
        except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise RecipeError(f"cannot read {str(folder / _BASKETS)!r}: {error}") from None
        return cls(baskets=baskets, catalog=catalog, has_times=_has_times(folder))

    def export(self, folder: Location) -> None:
        self.catalog.save(folder / _CATALOG)
        with replacing(folder / _BASKETS) as draft:
            disk_arrays.save_npz(draft, vars(self.baskets))
        self._write_about(folder)

    @classmethod
    def mapped(cls, folder: Path) -> "Data":
        baskets = Baskets(**disk_arrays.map_folder(folder))
        catalog = Catalog.mapped(folder / "catalog.arrow")
        return cls(baskets=baskets, catalog=catalog, has_times=_has_times(folder))

    def save_for_mapping(self, folder: Path) -> None:
        disk_arrays.save_folder(folder, vars(self.baskets))
        self.catalog.save_for_mapping(folder / "catalog.arrow")
        self._write_about(folder)

    def fingerprint(self) -> str:
        arrays = [each for each in vars(self.baskets).values() if each is not None]
        return fingerprint_of(*arrays, *self.catalog.categories_of(self.catalog.items.keys))

    def tokens(self, config: HSTUConfig) -> Tokens:
        return Tokens(
            user=config.user_table,
            actions=config.actions and self.baskets.actions is not None,
            categories=config.categories and len(self.catalog.categories.keys) > 0,
        )

    def _write_about(self, folder: Location) -> None:
        write_json(folder / _ABOUT, {"version": 1, "has_times": self.has_times})


def _has_times(folder: Location) -> bool:
    """The first release read only logs with times, and did not write this file."""
    return not (folder / _ABOUT).exists() or read_json(folder / _ABOUT, version=1)["has_times"]
