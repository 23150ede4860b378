"""One rank's shard of a table: an index from key to row, and rows in pages."""

from megatron_dynemb.store.memory import allocate
from megatron_dynemb.store.shard import Shard

__all__ = ["Shard", "allocate"]
