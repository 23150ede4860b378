"""A table's options: small frozen dataclasses, checked when a table is made from them."""

from megatron_dynemb.config.bounds import (
    LFU,
    LRU,
    TTL,
    CustomScore,
    Eviction,
    MinFrequency,
    Storage,
)
from megatron_dynemb.config.exchange import Exchange
from megatron_dynemb.config.initializers import (
    Constant,
    Initializer,
    Normal,
    TruncatedNormal,
    Uniform,
)
from megatron_dynemb.config.optimizers import SGD, Adagrad, Adam, OptimizerRule, RowWiseAdagrad
from megatron_dynemb.config.sharding import (
    AllReduceHook,
    Average,
    ColumnWise,
    Replicated,
    RowWise,
    Sharding,
    TableRowWise,
    TableWise,
)
from megatron_dynemb.config.spec import TableSpec

__all__ = [
    "LFU",
    "LRU",
    "SGD",
    "TTL",
    "Adagrad",
    "Adam",
    "AllReduceHook",
    "Average",
    "ColumnWise",
    "Constant",
    "CustomScore",
    "Eviction",
    "Exchange",
    "Initializer",
    "MinFrequency",
    "Normal",
    "OptimizerRule",
    "Replicated",
    "RowWise",
    "RowWiseAdagrad",
    "Sharding",
    "Storage",
    "TableRowWise",
    "TableSpec",
    "TableWise",
    "TruncatedNormal",
    "Uniform",
]
