"""Checks the arguments of `Table.sample` and `Table.topk`, and raises on all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megatron_dynemb.config import LFU
from megatron_dynemb.config.checks import OptionError, check_choice, check_integer
from megatron_dynemb.errors import table_error
from megatron_dynemb.nn import inputs
from megatron_dynemb.nn.inputs import Jagged
from megatron_dynemb.parallel import sampling
from megatron_dynemb.parallel.groups import describe
from megatron_dynemb.parallel.sampling import Sample
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.parallel.topk import TopK
from megatron_dynemb.parallel.topk import topk as search


def sample(table: ShardedTable, n: int, seed: int, by: str) -> Sample:
    """Collective over the shard group."""
    with _checking(table, "sample"):
        check_integer("sample's n", n, 0, inputs.MAX_IDS)
        check_integer("sample's seed", seed, -(2**63))
        check_choice("sample's by", by, "uniform", "frequency")
        if by == "frequency" and not isinstance(table.spec.eviction, LFU):
            raise OptionError("sampling by frequency needs the counts of eviction=de.LFU()")
    return sampling.sample(table, int(n), int(seed), by == "frequency")


def topk(
    table: ShardedTable, queries: Tensor, k: int, normalize: bool, exclude: Jagged | Tensor | None
) -> TopK:
    """Collective over the shard group."""
    with _checking(table, "topk"):
        check_integer("topk's k", k, 0)
        check_choice("topk's normalize", normalize, True, False)
        shape = tuple(getattr(queries, "shape", (0, 0)))
        if len(shape) != 2:
            raise OptionError(f"queries must have shape (queries, {table.dim}), not {shape}")
        queries_QD = inputs.floats(table, None, "queries", queries, (shape[0], table.dim)).detach()
        excluded_E2 = _excluded_pairs(table, exclude, queries_QD)
    return search(table, queries_QD, int(k), normalize, excluded_E2)


def _excluded_pairs(table: ShardedTable, exclude: object, queries_QD: Tensor) -> Tensor:
    count, device = len(queries_QD), queries_QD.device
    if exclude is None:
        return torch.empty(0, 2, dtype=torch.int64, device=device)
    if isinstance(exclude, Jagged):
        if exclude.weights is not None:
            raise OptionError("exclude takes no weights")
        keys = inputs.integers(table, None, "excluded keys", exclude.values)
        offsets, lists = inputs.boundaries(table, None, keys, exclude.offsets, closed=True)
        lengths_Q = offsets.diff()
        if offsets[0] != 0 or offsets[-1] != len(keys) or (lengths_Q < 0).any():
            raise OptionError(f"exclude's offsets must rise from 0 to {len(keys)}, its keys' count")
    else:
        keys = inputs.integers(table, None, "excluded keys", exclude)
        if keys.dim() != 2:
            shape = tuple(keys.shape)
            raise OptionError(
                f"exclude must be a de.Jagged or have 2 dimensions, not shape {shape}"
            )
        lists, lengths_Q = len(keys), keys.new_full((len(keys),), keys.shape[1])
    if lists != count:
        raise OptionError(f"exclude has {lists} lists of keys for {count} queries")
    return torch.stack([torch.repeat_interleave(lengths_Q).to(device), keys.view(-1)], 1)


@contextmanager
def _checking(table: ShardedTable, operation: str) -> Iterator[None]:
    with table.placement.channel.sharing_errors(describe(operation, [table])):
        try:
            yield
        except OptionError as error:
            raise table_error(table.name, str(error)) from None
