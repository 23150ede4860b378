"""Lets `requires_grad_()` on any ancestor reach a table.

torch's method only visits Parameters, and a table has none: one would show up in DDP's buckets, in
dense optimizers and in checkpoints. torch offers no hook there, so the method is extended, once,
when the first table is made. It does for every other module what it did before.
"""

import functools

from torch import nn


@functools.cache
def let_ancestors_freeze(table_class: type[nn.Module]) -> None:
    original = nn.Module.requires_grad_

    @functools.wraps(original)
    def requires_grad_(self: nn.Module, requires_grad: bool = True) -> nn.Module:
        original(self, requires_grad)
        for module in self.modules():
            if isinstance(module, table_class):
                module.requires_grad = requires_grad  # type: ignore[assignment]
        return self

    nn.Module.requires_grad_ = requires_grad_  # type: ignore[method-assign,assignment]
