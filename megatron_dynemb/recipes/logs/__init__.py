"""Reads a log of interactions, as people have it on disk, into table keys and times."""

from megatron_dynemb.recipes.logs.catalog import Catalog
from megatron_dynemb.recipes.logs.columns import Columns
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.reading import Log, read_log

__all__ = ["Catalog", "Columns", "Log", "LogError", "read_log"]
