"""The settings that bound the tables, which several models share."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_dynemb.recipes.run.settings import RecipeConfig, RecipeError, flag_of, setting

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_BYTES = {"": 1, "b": 1, "mb": 10**6, "gb": 10**9, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True, kw_only=True)
class TableConfig(RecipeConfig):
    """Bounds each table of ids: those of items and users, or that of each id column."""

    capacity: int | None = setting(None, "the most rows of each table of ids", high=2**62, since=3)
    eviction: str | None = setting(
        None,
        "which rows go first: the least used, or with --ttl the longest unused in the data",
        choices=("lfu", "lru"),
        since=3,
    )
    ttl: str | None = setting(
        None,
        "forget an id that the data has not had for this long, such as 12h, 30d or 8w",
        metavar="TIME",
        since=3,
    )
    admission: int | None = setting(
        None, "store an id only once training has used it this often", high=2**24, since=3
    )
    row_dtype: str = setting(
        "float32", "the type of the rows", choices=("float32", "bfloat16", "float16"), since=3
    )
    device_bytes: str | None = setting(
        None,
        "GPU memory for each table of ids on a rank, such as 8GiB; other rows are on the host",
        metavar="SIZE",
        may_change=True,
        since=3,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ttl_seconds == 0:
            raise RecipeError(f"--ttl: expected a second or more, got {self.ttl!r}")
        if self.ttl and self.eviction == "lfu":
            raise RecipeError("--ttl goes by time, so it takes no --eviction lfu")
        _quantity("device_bytes", self.device_bytes, _BYTES, "512MB or 8GiB")

    @property
    def evicts_by_time(self) -> bool:
        return self.eviction == "lru" or self.ttl is not None

    @property
    def ttl_seconds(self) -> int | None:
        return _quantity("ttl", self.ttl, _SECONDS, "90min, 12h, 30d or 8w")

    def check_update_of(self, earlier: RecipeConfig) -> None:
        assert isinstance(earlier, TableConfig)
        if self.evicts_by_time != earlier.evicts_by_time:
            kept = "times" if earlier.evicts_by_time else "counts of uses"
            raise RecipeError(
                f"the earlier run's rows have {kept}, so an update cannot change between "
                "--eviction lfu and --eviction lru or --ttl: train anew"
            )

    def table_options(self, *, of_ids: bool) -> dict[str, Any]:
        """Returns arguments for `de.Table`. A small table, as of categories, gets only the type."""
        import torch

        import megatron_dynemb as de

        dtype = getattr(torch, self.row_dtype)
        if not of_ids:
            return {"storage": de.Storage(dtype=dtype)}
        by_time = de.LRU() if self.ttl_seconds is None else de.TTL(self.ttl_seconds)
        budget = _quantity("device_bytes", self.device_bytes, _BYTES, "")
        return {
            "capacity": self.capacity,
            "eviction": by_time if self.evicts_by_time else de.LFU(),
            "admission": None if self.admission is None else de.MinFrequency(self.admission),
            "storage": de.Storage(dtype=dtype, device_bytes=budget),
        }


def _quantity(name: str, text: str | None, units: Mapping[str, int], examples: str) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([a-z]*)", text.lower())
    if match is None or match[2] not in units:
        raise RecipeError(f"{flag_of(name)}: expected something like {examples}, got {text!r}")
    return int(float(match[1]) * units[match[2]])
