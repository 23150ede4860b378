"""Puts a lookup into torch's graph. Backward adds into the working set and returns no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_dynemb.nn import unstepped
from megatron_dynemb.parallel import averaging, gradients
from megatron_dynemb.parallel.lookup import Lookup, Query
from megatron_dynemb.parallel.phases import phase
from megatron_dynemb.parallel.pooling import PooledLookup

Output = tuple[tuple[int, ...], torch.dtype]  # its shape and type

# Makes the outputs require grad. It is not a Parameter, so DDP and optimizers never see it.
with torch.inference_mode(False):
    _LEAF = torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True)


def attach(
    lookup: Lookup | PooledLookup, queries: Sequence[Query], outputs: Sequence[Output]
) -> Sequence[Tensor]:
    """The lookup's outputs, differentiable where a table trains or weights need a gradient."""
    weights = [query.weights for query in queries if query.weights is not None]
    if weights and any(query.needs_rows for query in queries):
        # A node of its own lets backward see whether it was asked for the tables too.
        return _Lookup.apply(_LEAF.view(0), lookup, queries, outputs, *weights)
    if any(query.trains for query in queries):
        return _Lookup.apply(_LEAF, lookup, queries, outputs, *weights)
    return _pool(lookup, outputs)


def _pool(lookup: Lookup | PooledLookup, outputs: Sequence[Output]) -> list[Tensor]:
    # Each output is a tensor of its own, since a pipeline stage may not return a view.
    pooled = [torch.empty(shape, dtype=torch.float32, device=lookup.device) for shape, _ in outputs]
    lookup.pool(pooled)
    return [
        tensor if dtype == torch.float32 else tensor.to(dtype)
        for tensor, (_, dtype) in zip(pooled, outputs, strict=True)
    ]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        lookup: Lookup,
        queries: Sequence[Query],
        outputs: Sequence[Output],
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.lookup, ctx.queries, ctx.anchor_node = lookup, queries, anchor.grad_fn
        ctx.save_for_backward(*weights)
        ctx.set_materialize_grads(False)  # an output that is not used touches no row
        pooled = _pool(lookup, outputs)
        ctx.mark_non_differentiable(
            *(
                tensor
                for tensor, query in zip(pooled, queries, strict=True)
                if not (query.trains or (query.weights is not None and query.weights.requires_grad))
            )
        )
        return tuple(pooled)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        lookup: Lookup = ctx.lookup
        queries: Sequence[Query] = ctx.queries
        lookup.check_open()
        averaging.wait([query.table for query in queries])  # if the model's forward has not
        weights = ctx.saved_tensors  # raises if they were changed in place
        with phase("accumulate", queries[0].table):
            grads = [None if g is None else g.float().contiguous() for g in output_grads]
            weighted = [i for i, query in enumerate(queries) if query.weights is not None]
            weight_grads = [
                lookup.weight_gradients(i, grad).view_as(weight)
                if needed and (grad := grads[i]) is not None
                else None
                for i, weight, needed in zip(
                    weighted, weights, ctx.needs_input_grad[4:], strict=True
                )
            ]
            if ctx.anchor_node is None or torch._C._will_engine_execute_node(ctx.anchor_node):
                tables = lookup.accumulate(grads)
            else:
                tables = []
        unstepped.note_gradients(tables)
        if eager := [table for table in tables if table.spec.exchange.mode == "immediate"]:
            gradients.send_to_owners("backward", eager)
        return None, None, None, None, *weight_grads


def will_be_recomputed() -> bool:
    """Whether this is the first, graphless pass of a reentrant checkpoint, such as Megatron's.

    Those run inside an autograd Function, which unlike `no_grad` turns off forward mode too.
    """
    graphless = not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
    return graphless and not torch.is_inference_mode_enabled() and not in_backward()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_traced() -> bool:
    """A trace would record only the allocation of the outputs, and replay garbage."""
    kinds = torch._C._TorchDispatchModeKey
    modes = (torch._C._get_dispatch_mode(kind) for kind in (kinds.PROXY, kinds.FAKE))
    return torch.jit.is_tracing() or any(mode is not None for mode in modes)
