"""The table that users make, share between modules, and read or write by key."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from megatron_dynemb.config import (
    AllReduceHook,
    Eviction,
    Exchange,
    Initializer,
    MinFrequency,
    Normal,
    OptimizerRule,
    RowWise,
    Sharding,
    Storage,
    TableSpec,
)
from megatron_dynemb.errors import table_error
from megatron_dynemb.nn import ancestors, devices, inputs, retrieval, state_dicts, unstepped
from megatron_dynemb.nn.stats import TableStats, measure
from megatron_dynemb.parallel import access, averaging, restoring
from megatron_dynemb.parallel.groups import describe
from megatron_dynemb.parallel.sampling import Sample
from megatron_dynemb.parallel.sharded_table import ShardedTable
from megatron_dynemb.parallel.topk import TopK

_BATCH_BYTES = 32 << 20


class Table(nn.Module):
    """Rows of `dim` floats, keyed by any int64 and spread over ranks.

    A key that is not stored reads as its first row, a pure function of `seed`, `name` and the key.
    It is stored by the first optimizer step that has a gradient for it. Like a parameter, it is
    made on torch's default device and moves with `.to()`. Its methods answer on that device.

    Args:
        name: The table's identity. In one model, tables with equal names are one table.
        dim: The width of a row.
        init: The distribution of first rows.
        seed: Seeds the first rows. torch's random state is not used.
        optimizer: The update rule. Unset, it follows Megatron's config, or else is Adam.
        capacity: The most rows that the whole table keeps. Unset, it grows without bound.
        eviction: Which rows go first. With a capacity, the default is `LRU()`.
        admission: Which keys get a row. Unset, all that are trained.
        sharding: Which ranks hold it, and whether it has replicas.
        storage: The rows' type, their budget of device memory, and when they are allocated.
        missing: What a key that is not stored reads as after `model.eval()`.
        exchange: How gradients travel.
    """

    def __init__(
        self,
        name: str,
        dim: int,
        *,
        init: Initializer = Normal(),  # noqa: B008 - frozen
        seed: int = 0,
        optimizer: OptimizerRule | None = None,
        capacity: int | None = None,
        eviction: Eviction | None = None,
        admission: MinFrequency | None = None,
        sharding: Sharding = RowWise(),  # noqa: B008 - frozen
        storage: Storage = Storage(),  # noqa: B008 - frozen
        missing: Literal["initial", "zeros"] = "initial",
        exchange: Exchange = Exchange(),  # noqa: B008 - frozen
    ) -> None:
        super().__init__()
        spec = TableSpec(
            name=name,
            dim=dim,
            init=init,
            seed=seed,
            optimizer=optimizer,
            capacity=capacity,
            eviction=eviction,
            admission=admission,
            sharding=sharding,
            storage=storage,
            missing=missing,
            exchange=exchange,
        )
        hook = None if sharding.sync is None else sharding.sync.hook
        if sharding.sync is not None:  # a function can be neither compared between ranks nor saved
            spec = replace(spec, sharding=replace(sharding, sync=replace(sharding.sync, hook=None)))
        self._sharded = ShardedTable(spec, devices.for_new_table(name))
        self._sharded.all_reduce_hook = hook
        self._output_dtype = torch.get_default_dtype()
        ancestors.let_ancestors_reach(Table)

    @property
    def name(self) -> str:
        return self._sharded.name

    @property
    def dim(self) -> int:
        return self._sharded.dim

    @property
    def device(self) -> torch.device:
        return self._sharded.device

    @property
    def requires_grad(self) -> bool:
        return not self._sharded.frozen

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._sharded.frozen = not value

    @property
    def local_columns(self) -> range:
        """The columns in `local_rows` and `grad`: all of them, unless the table is column-wise."""
        placement = self._sharded.placement
        spread = placement.spread
        return (
            spread.columns(placement.channel.rank, self.dim)
            if spread.by_columns
            else range(self.dim)
        )

    def read(self, keys: Tensor) -> Tensor:
        """The rows of `keys`, stored or not, outside autograd. Collective."""
        flat = self._shared_keys("read", keys)
        rows = access.read(self._sharded, flat, evaluating=not self.training)
        return rows.view(*keys.shape, self.dim)

    def contains(self, keys: Tensor) -> Tensor:
        """Whether each key is stored. Collective."""
        flat = self._shared_keys("contains", keys)
        return access.contains(self._sharded, flat).view(keys.shape)

    def scores(self, keys: Tensor) -> Tensor:
        """Each key's eviction score, or the smallest int64 if it is not stored. Collective."""
        self._require_scores()
        flat = self._shared_keys("scores", keys)
        return access.scores(self._sharded, flat).view(keys.shape)

    def write(self, keys: Tensor, rows: Tensor, *, scores: Tensor | None = None) -> None:
        """Stores rows; a stored key keeps its optimizer state. Collective.

        Of several rows for one key, the first one of the lowest rank wins. Admission does not
        apply, but the capacity does. `scores` sets the keys' eviction scores.
        """

        def check() -> dict[str, Tensor]:
            flat = self._keys(keys)
            given, marks = (inputs.brought_to(self._sharded, value) for value in (rows, scores))
            checked = inputs.floats(self._sharded, None, "rows", given, (*keys.shape, self.dim))
            weights = checked.detach().view(-1, self.dim)
            stored = weights.to(self._sharded.spec.storage.dtype)
            if stored.dtype != weights.dtype and (stored.isinf() & weights.isfinite()).any():
                raise table_error(self.name, f"some of the rows are too large for {stored.dtype}")
            records = {"keys": flat, "weights": stored}
            if scores is not None:
                self._require_scores()
                records["scores"] = inputs.scores_like(self._sharded, None, marks, keys).view(-1)
            return records

        access.write(self._sharded, check)

    def erase(self, keys: Tensor) -> None:
        """Forgets the keys' rows and optimizer state; keys not stored are ignored. Collective."""
        access.erase(self._sharded, lambda: {"keys": self._keys(keys)})

    def num_rows(self) -> int:
        """The number of stored keys on all ranks. Collective."""
        table = self._sharded
        what = describe("num_rows", [table])
        return table.placement.channel.sum(what, [table.counted_rows], torch.int64)[0]

    def sample(
        self, n: int, *, seed: int, by: Literal["uniform", "frequency"] = "uniform"
    ) -> Sample:
        """`n` stored keys, drawn with replacement, and their log-probabilities. Collective.

        All ranks pass the same arguments and get the same keys, at any layout. "frequency" weighs
        keys by their LFU scores. If there is no key to draw, the result is empty.
        """
        return retrieval.sample(self._sharded, n, seed, by)

    def topk(
        self,
        queries: Tensor,
        k: int,
        *,
        normalize: bool = False,
        exclude: inputs.Jagged | Tensor | None = None,
    ) -> TopK:
        """For each query, the `k` stored keys whose rows have the highest dot product. Collective.

        Ranks may pass different queries. `normalize` scores by cosine, and `exclude` lists keys to
        leave out for each query. Ties go to the lower key. The result has at most `num_rows()`
        columns. A key that scores NaN is left out, and a place that no key fills scores `-inf`.
        """
        return retrieval.topk(self._sharded, queries, k, normalize, exclude)

    def stats(self, *, local: bool = False) -> TableStats:
        """Totals over the ranks, which is collective, or with `local` this rank's own."""
        return measure(self._sharded, local=local)

    def local_rows(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Copies of this rank's `(keys, rows)`, in batches and in no order. Sends nothing."""
        table = self._sharded
        shard, epoch, size = table.shard, table.epoch, len(table.shard)
        batch = max(_BATCH_BYTES // (4 * self.dim), 1)
        for begin in range(0, size, batch):
            if table.epoch != epoch:
                raise table_error(self.name, "it changed while local_rows() was being read")
            rows = range(begin, min(begin + batch, size))
            yield shard.keys.take(rows)[:, 0], shard.weights.take(rows).float()

    def grad(self) -> tuple[Tensor, Tensor]:
        """After finalize, the touched keys that this rank owns, sorted, and their gradients."""
        table = self._sharded
        if table.has_gradient and not table.finalized:
            raise table_error(self.name, "call de.finalize_embedding_grads(model) before grad()")
        table.check_nothing_lost()
        unstepped.note_used([table])
        keys, sums = table.sums.gradient()
        return keys, sums[:, : len(self.local_columns)] * table.total_scale

    def sync(self) -> None:
        """Averages the replicas now, between steps. Collective over all ranks that hold it."""
        self._require_averaging("sync")
        averaging.sync_now([self._sharded])

    def set_all_reduce_hook(self, hook: AllReduceHook | None) -> None:
        """Replaces the reduction of replicas that average, and any hook that `Average` was given.

        `hook(tensors, group)` must average the tensors in place over the process group. It may
        return a handle with `wait()`, or a list of them. None restores the built-in reduction.
        """
        self._require_averaging("set_all_reduce_hook")
        if hook is not None and not callable(hook):
            raise table_error(self.name, f"the hook must be a function, not {hook!r}")
        self._sharded.all_reduce_hook = hook

    def _require_scores(self) -> None:
        if self._sharded.spec.eviction is None:
            raise table_error(self.name, "it keeps no scores, since it has no eviction")

    def _require_averaging(self, method: str) -> None:
        if self._sharded.spec.sharding.sync is None:
            raise table_error(self.name, f"{method} needs a sharding with sync=de.Average(...)")

    def _keys(self, keys: Tensor) -> Tensor:
        table = self._sharded
        return inputs.integers(table, None, "keys", inputs.brought_to(table, keys)).view(-1)

    def _shared_keys(self, operation: str, keys: Tensor) -> Tensor:
        table = self._sharded
        with table.placement.channel.sharing_errors(describe(operation, [table])):
            return self._keys(keys)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.half()` and its kin set the type of the outputs. Rows keep theirs."""
        probe = fn(torch.empty(0, dtype=self._output_dtype, device=self.device))
        devices.move(self._sharded, probe.device)
        self._output_dtype = probe.dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not state_dicts.is_left_out(self.name):
            state_dicts.save_table(self._sharded, destination, prefix)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kw: Any) -> None:
        missing_keys, ours = args[2], [key for key in state_dict if key.startswith(prefix)]
        if not state_dicts.is_left_out(self.name):
            ours = ours and state_dicts.load_table(self._sharded, state_dict, prefix)
            missing_keys.extend([] if ours else [prefix + state_dicts.INFO])
        others = {key: value for key, value in state_dict.items() if key not in ours}
        super()._load_from_state_dict(others, prefix, *args, **kw)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise table_error(self.name, "it cannot be pickled; use state_dict() or de.save")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """As with a parameter, the copy has no optimizer. Collective if the table is sharded."""
        if id(self._sharded) not in memo:
            memo[id(self._sharded)] = restoring.duplicate(self._sharded)
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        return twin

    def extra_repr(self) -> str:
        table = self._sharded
        parts: list[Any] = [repr(self.name), f"dim={self.dim}", f"local_rows={len(table.shard)}"]
        parts.append(type(table.spec.sharding).__name__)
        if table.bound is not None:
            parts[-1] += f"({table.bound.describe(self.dim)})"
        for option in ("optimizer", "capacity", "eviction", "admission"):
            if (value := getattr(table.spec, option)) is not None:
                parts.append(f"{option}={value}")
        if self.device.type != "cpu":
            parts.append(f"device={self.device}")
        if not self.requires_grad:
            parts.append("frozen")
        return ", ".join(parts)
