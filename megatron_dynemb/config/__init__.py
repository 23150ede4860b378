"""A table's options: small frozen dataclasses, checked when a table is made from them."""

from megatron_dynemb.config.exchange import Exchange
from megatron_dynemb.config.initializers import (
    Constant,
    Initializer,
    Normal,
    TruncatedNormal,
    Uniform,
)
from megatron_dynemb.config.optimizers import SGD, Adagrad, Adam, OptimizerRule, RowWiseAdagrad
from megatron_dynemb.config.spec import TableSpec

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Constant",
    "Exchange",
    "Initializer",
    "Normal",
    "OptimizerRule",
    "RowWiseAdagrad",
    "TableSpec",
    "TruncatedNormal",
    "Uniform",
]
