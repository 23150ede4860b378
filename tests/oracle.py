"""The reference: one process, a dense `nn.Embedding`, and torch's optimizers on touched rows.

It shares no code with the package. It takes the initial values from the table under test.
"""

import torch
import torch.nn.functional as F
from torch import nn


class RowWiseAdagrad(torch.optim.Optimizer):
    """torch's Adagrad with the squares averaged over each row. torch itself has none."""

    def __init__(self, params, lr, weight_decay=0.0, eps=1e-10, initial_accumulator_value=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.eps, self.start = eps, initial_accumulator_value

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        (weight,) = group["params"]
        grad = weight.grad + group["weight_decay"] * weight
        total = self.state[weight].setdefault("sum", torch.full((len(weight), 1), self.start))
        total += grad.square().mean(1, keepdim=True)
        weight -= group["lr"] * grad / (total.sqrt() + self.eps)


TORCH_OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "Adam": torch.optim.AdamW,
    "Adagrad": torch.optim.Adagrad,
    "RowWiseAdagrad": RowWiseAdagrad,
}


class OracleTable(nn.Module):
    """`keys` are all the keys that the test will use, and `rows` their initial values."""

    def __init__(self, keys, rows, rule, *, lr, weight_decay=0.0, **options):
        super().__init__()
        self.keys, order = keys.sort()
        self.weight = nn.Parameter(rows[order].clone())
        self.optimizer = TORCH_OPTIMIZERS[rule](
            [self.weight], lr=lr, weight_decay=weight_decay, **options
        )
        self.start = options.get("initial_accumulator_value", 0.0)
        self.touched = torch.zeros(len(keys), dtype=torch.bool)
        self.stored = torch.zeros(len(keys), dtype=torch.bool)

    def index(self, ids):
        index = torch.searchsorted(self.keys, torch.as_tensor(ids).long().contiguous())
        assert torch.equal(self.keys[index], torch.as_tensor(ids).long())
        return index

    def embed(self, ids, padding_idx=None):
        rows = F.embedding(self.index(ids), self.weight)
        if padding_idx is not None:
            rows = rows * (ids != padding_idx)[..., None]
        return self._touching(rows, ids, padding_idx)

    def bag(self, ids, offsets=None, *, padding_idx=None, **options):
        padding = None if padding_idx is None else int(self.index(padding_idx))
        offsets = None if offsets is None else offsets.long()
        rows = F.embedding_bag(
            self.index(ids), self.weight, offsets, padding_idx=padding, **options
        )
        return self._touching(rows, ids, padding_idx)

    def _touching(self, rows, ids, padding_idx):
        index = self.index(ids.flatten() if padding_idx is None else ids[ids != padding_idx])

        def touch(_):
            self.touched[index] = True

        if rows.requires_grad:
            rows.register_hook(touch)
        return rows

    @torch.no_grad()
    def step(self):
        """Steps every row, then puts back the untouched ones and their state."""
        if self.weight.grad is None:
            self.weight.grad = torch.zeros_like(self.weight)
        state = self.optimizer.state[self.weight]
        weight, before = self.weight.clone(), {name: t.clone() for name, t in state.items()}
        self.optimizer.step()
        idle = ~self.touched
        self.weight[idle] = weight[idle]
        for name, tensor in state.items():
            if tensor.dim() == 2:
                tensor[idle] = before[name][idle] if name in before else self.start
        self.stored |= self.touched
        self.zero_grad()

    def zero_grad(self, set_to_none=True):
        self.weight.grad = None
        self.touched.fill_(False)

    def rows(self):
        """The keys that a table would store, sorted, and their rows."""
        return self.keys[self.stored], self.weight.detach()[self.stored]


def stored_rows(table):
    """This rank's keys and rows of a `de.Table`, sorted."""
    empty = torch.empty(0, dtype=torch.int64), torch.empty(0, table.dim)
    return merge_rows([*table.local_rows()] or [empty])


def merge_rows(parts):
    """The `(keys, rows)` of several ranks as one, sorted. A key on two ranks stays twice."""
    keys, order = torch.cat([keys for keys, _ in parts]).sort()
    return keys, torch.cat([rows for _, rows in parts])[order]


def assert_rows_match(actual, expected, tolerance=1e-5):
    """The same keys, and every row within `tolerance` of its own size."""
    assert actual[0].tolist() == expected[0].tolist()
    error = (actual[1] - expected[1]).norm(dim=1) / expected[1].norm(dim=1).clamp(min=1e-30)
    assert bool((error <= tolerance).all()), f"a row is off by {error.max():.2e} of its size"
