"""Puts a lookup into torch's graph. Backward adds into the working set and returns no gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_dynemb.kernels import HOST
from megatron_dynemb.nn import unstepped
from megatron_dynemb.nn.inputs import Jagged
from megatron_dynemb.parallel import averaging, gradients
from megatron_dynemb.parallel.lookup import Lookup
from megatron_dynemb.parallel.phases import phase
from megatron_dynemb.parallel.pooling import PooledLookup
from megatron_dynemb.parallel.query import Query


@dataclass(slots=True, eq=False)
class Call(Query):
    """One feature's checked input, and the output that it needs."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    training: bool = True  # the table's mode, as a module
    ragged: Jagged | None = None  # the input, if the output is to be ragged like it


_MANY_OUTPUTS = 4

# Makes the outputs require grad. It is not a Parameter, so DDP and optimizers never see it.
with torch.inference_mode(False):
    _LEAF = torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True)


def attach(lookup: Lookup | PooledLookup, calls: Sequence[Call]) -> Sequence[Tensor]:
    """The lookup's outputs, differentiable where a table trains or weights need a gradient."""
    weights = [call.weights for call in calls if call.weights is not None]
    if weights and any(call.needs_rows for call in calls):
        # A node of its own lets backward see whether it was asked for the tables too.
        return _Lookup.apply(_leaf(lookup.device).view(0), lookup, calls, *weights)
    if any(call.trains for call in calls):
        return _Lookup.apply(_leaf(lookup.device), lookup, calls, *weights)
    return _pool(lookup, calls)


def _leaf(device: torch.device) -> Tensor:
    """At the end of backward, torch waits only for the streams that leaves were first used on."""
    if device is HOST:
        return _LEAF
    return torch.empty(0, device=device, dtype=torch.float32, requires_grad=True)


def _pool(lookup: Lookup | PooledLookup, calls: Sequence[Call]) -> Sequence[Tensor]:
    pooled = _allocate([call.shape for call in calls], lookup.device)
    lookup.pool(pooled)
    if {call.dtype for call in calls} == {torch.float32}:
        return pooled
    return [tensor.to(call.dtype) for tensor, call in zip(pooled, calls, strict=True)]


def _allocate(shapes: list[tuple[int, ...]], device: torch.device) -> Sequence[Tensor]:
    """No output is a view, since a pipeline stage may not return one.

    Many of one kind share a block, because allocating a small one takes as long as filling it.
    """
    tail = shapes[0][1:]
    if len(shapes) < _MANY_OUTPUTS or not tail or {shape[1:] for shape in shapes} != {tail}:
        return [torch.empty(*shape, dtype=torch.float32, device=device) for shape in shapes]
    rows = [shape[0] for shape in shapes]
    block = torch.empty(sum(rows), *tail, dtype=torch.float32, device=device)
    return block.unsafe_split_with_sizes(rows)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, lookup: Lookup, calls: Sequence[Call], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.lookup, ctx.calls, ctx.anchor_node = lookup, calls, anchor.grad_fn
        ctx.save_for_backward(*weights)
        ctx.set_materialize_grads(False)  # an output that is not used touches no row
        pooled = _pool(lookup, calls)
        constant = [
            tensor
            for tensor, call in zip(pooled, calls, strict=True)
            if not (call.trains or (call.weights is not None and call.weights.requires_grad))
        ]
        ctx.mark_non_differentiable(*constant)
        return tuple(pooled)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # create_graph=True
            return once_differentiable(_backward)(ctx, *output_grads)
        return _backward(ctx, *output_grads)


def _backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    lookup: Lookup = ctx.lookup
    calls: Sequence[Call] = ctx.calls
    lookup.check_open()
    averaging.wait(lookup.tables)  # if the model's forward has not
    weights = ctx.saved_tensors  # raises if they were changed in place
    with phase("accumulate", calls[0].table):
        grads = [*map(_for_kernels, output_grads)]
        weight_grads = _weight_gradients(ctx, weights, grads) if weights else []
        asked = ctx.anchor_node is None or torch._C._will_engine_execute_node(ctx.anchor_node)
        tables = lookup.accumulate(grads) if asked else []
    unstepped.note_gradients(tables)
    if eager := [table for table in tables if table.spec.exchange.mode == "immediate"]:
        gradients.send_to_owners("backward", eager)
    return None, None, None, *weight_grads


def _for_kernels(grad: Tensor | None) -> Tensor | None:
    if grad is None or (grad.dtype is torch.float32 and grad.is_contiguous()):
        return grad
    return grad.float().contiguous()


def _weight_gradients(
    ctx: Any, weights: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    weighted = [i for i, call in enumerate(ctx.calls) if call.weights is not None]
    return [
        ctx.lookup.weight_gradients(i, grad).view_as(weight)
        if needed and (grad := grads[i]) is not None
        else None
        for i, weight, needed in zip(weighted, weights, ctx.needs_input_grad[3:], strict=True)
    ]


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
    if torch._C._is_tracing():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    kinds = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(kind) is not None for kind in (kinds.PROXY, kinds.FAKE))
