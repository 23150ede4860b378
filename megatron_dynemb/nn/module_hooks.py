"""Lets `requires_grad_()` and `zero_grad()` on any ancestor reach a table.

torch's methods only visit Parameters, and a table has none: one would show up in DDP's buckets, in
dense optimizers and in checkpoints. torch offers no hook there, so both are extended, once, when
the first table is made. They do for every other module what they did before.
"""

import functools
from typing import Any

from torch import nn


@functools.cache
def let_ancestors_reach(table_class: type[Any]) -> None:
    stock_requires_grad, stock_zero_grad = nn.Module.requires_grad_, nn.Module.zero_grad

    def tables(model: nn.Module) -> list[Any]:
        return [module for module in model.modules() if isinstance(module, table_class)]

    @functools.wraps(stock_requires_grad)
    def requires_grad_(self: nn.Module, requires_grad: bool = True) -> nn.Module:
        stock_requires_grad(self, requires_grad)
        for table in tables(self):
            table.requires_grad = requires_grad
        return self

    @functools.wraps(stock_zero_grad)
    def zero_grad(self: nn.Module, set_to_none: bool = True) -> None:
        stock_zero_grad(self, set_to_none)
        for table in tables(self):
            table._sharded.step.discard_gradients()

    nn.Module.requires_grad_ = requires_grad_  # type: ignore[method-assign,assignment]
    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign]
