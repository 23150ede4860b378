"""Everything that defines a table."""

import hashlib
from dataclasses import dataclass, fields
from typing import get_args

from megatron_dynemb.config.checks import OptionError, check_integer, check_kind
from megatron_dynemb.config.exchange import Exchange
from megatron_dynemb.config.initializers import Initializer
from megatron_dynemb.config.optimizers import OptimizerRule
from megatron_dynemb.errors import table_error

MAX_DIM = 2**24


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    name: str
    dim: int
    init: Initializer
    seed: int
    optimizer: OptimizerRule | None
    exchange: Exchange

    def __post_init__(self) -> None:
        try:
            self._check()
        except OptionError as problem:
            raise table_error(self.name, str(problem)) from None

    def _check(self) -> None:
        if not isinstance(self.name, str) or not self.name or not self.name.isprintable():
            raise OptionError("the name must be a non-empty string of printable characters")
        check_integer("dim", self.dim, 1, MAX_DIM)
        check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        check_kind("init", self.init, *get_args(Initializer))
        self.init._check()
        if self.optimizer is not None:
            check_kind("optimizer", self.optimizer, *get_args(OptimizerRule))
            self.optimizer._check()
        check_kind("exchange", self.exchange, Exchange)
        self.exchange._check()

    @property
    def row_seed(self) -> int:
        """64 bits from the seed and the name, so that tables with one seed still differ."""
        digest = hashlib.blake2b(f"{int(self.seed)}:{self.name}".encode(), digest_size=8)
        return int.from_bytes(digest.digest(), "little")

    def differences(self, other: "TableSpec") -> str:
        """The options in which two definitions disagree, in words."""
        pairs = ((f.name, getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return "; ".join(f"{name}={a!r} and {name}={b!r}" for name, a, b in pairs if a != b)
