"""Tables on disk."""

from megatron_dynemb.checkpoint.reader import Checkpoint, StoredTable
from megatron_dynemb.checkpoint.training import load, save
from megatron_dynemb.checkpoint.writer import Writer
from megatron_dynemb.parallel.saved_table import Records, SavedOptimizer, SavedTable

__all__ = [
    "Checkpoint",
    "Records",
    "SavedOptimizer",
    "SavedTable",
    "StoredTable",
    "Writer",
    "load",
    "save",
]
