"""Operations on all the tables of a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.nn.table import Table, unify
from megatron_dynemb.parallel import binding, fetch, gradients
from megatron_dynemb.parallel.sharded_table import ShardedTable, by_channel

Model = nn.Module | Sequence[nn.Module]  # a module, or a rank's chunks of a pipeline


def tables_of(model: Model) -> list[Table]:
    """One table for each name in the model, sorted by name."""
    chunks: Sequence[Any] = model if isinstance(model, list | tuple) else [model]
    for chunk in chunks:
        if not isinstance(chunk, nn.Module):
            raise TableError(
                f"pass the model itself, not a {type(chunk).__name__}: tables are not parameters"
            )
    return unify(m for chunk in chunks for m in chunk.modules() if isinstance(m, Table))


def states_of(model: Model) -> list[ShardedTable]:
    return [table._sharded for table in tables_of(model)]


def shard(model: Model, group: dist.ProcessGroup | None = None) -> None:
    """Spreads the model's tables over the ranks of `group`, by default over all ranks.

    Collective over all ranks of the job; each passes the group that it belongs to. Tables that are
    sharded already stay as they are. `EmbeddingOptimizer` calls this.
    """
    if not dist.is_initialized():
        tables_of(model)
        return
    tables: list[ShardedTable] = []
    world = dist.group.WORLD
    assert world is not None
    ranks, problem = None, None
    try:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TableError(f"de.shard takes a process group that this rank is in, not {group!r}")
        ranks = tuple(sorted(dist.get_process_group_ranks(group or world)))
        tables = states_of(model)
        for table in tables:
            if group is not None and table.bound and table.bound.channel.ranks != ranks:
                raise table_error(table.name, f"it is sharded over {table.bound.channel.ranks}")
    except TableError as error:
        problem = str(error)
    timeout = binding.timeout_of(world if problem else group or world)
    site = binding.Site(stage=ranks, timeout=timeout, mean_scale=1 / len(ranks or (0,)))
    binding.bind(tables, site, problem)


def finalize_embedding_grads(model: Model) -> None:
    """Sends the accumulated gradients to their owners, and averages them over the ranks by key.

    Collective. After it, `table.grad()` has the gradient. More may be accumulated afterwards.
    """
    gradients.finalize(states_of(model))


@contextmanager
def join(model: Model) -> Iterator[None]:
    """Lets ranks make different numbers of lookups, as in evaluation.

    A rank that leaves the block serves the others' lookups and reads until all have left.
    """
    channels = [channel for channel, _ in by_channel(states_of(model)) if channel.size > 1]
    if len(channels) > 1:
        raise TableError("de.join needs all the model's tables to be sharded over the same ranks")
    yield
    for channel in channels:
        fetch.serve_until_all_join(channel)
