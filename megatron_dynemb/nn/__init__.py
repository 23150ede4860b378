"""Tables as torch modules, with their autograd and their optimizer."""

from megatron_dynemb.nn.collection import EmbeddingCollection
from megatron_dynemb.nn.collectives import all_gather_v, reduce_scatter_v
from megatron_dynemb.nn.hashing import hash_keys
from megatron_dynemb.nn.inputs import Jagged
from megatron_dynemb.nn.model import finalize_embedding_grads, join, shard
from megatron_dynemb.nn.modules import Embedding, EmbeddingBag
from megatron_dynemb.nn.optimizer import EmbeddingOptimizer
from megatron_dynemb.nn.state_dicts import without_tables
from megatron_dynemb.nn.stats import TableStats
from megatron_dynemb.nn.table import Table
from megatron_dynemb.parallel.sampling import Sample
from megatron_dynemb.parallel.topk import TopK

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "EmbeddingOptimizer",
    "Jagged",
    "Sample",
    "Table",
    "TableStats",
    "TopK",
    "all_gather_v",
    "finalize_embedding_grads",
    "hash_keys",
    "join",
    "reduce_scatter_v",
    "shard",
    "without_tables",
]
