"""One rank's memory: a table's shard, and the working set of a step. Nothing here communicates."""

from megatron_dynemb.store.memory import allocate, upload
from megatron_dynemb.store.shard import NO_SCORE, Records, Shard
from megatron_dynemb.store.working_set import WorkingSet

__all__ = ["NO_SCORE", "Records", "Shard", "WorkingSet", "allocate", "upload"]
