"""Tables on disk."""

from megatron_dynemb.checkpoint.dense import import_dense
from megatron_dynemb.checkpoint.exporting import export
from megatron_dynemb.checkpoint.reader import Checkpoint, StoredTable
from megatron_dynemb.checkpoint.serving import load_export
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
    "export",
    "import_dense",
    "load",
    "load_export",
    "save",
]
