"""The optimizer of tables, as a `torch.optim.Optimizer` with one parameter group for each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_dynemb import kernels
from megatron_dynemb.comm.group import raise_on_all_ranks
from megatron_dynemb.config import SGD, Adam, OptimizerRule
from megatron_dynemb.config.checks import OptionError, check_number
from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.nn import step_guard
from megatron_dynemb.nn.model import Model, shard, states_of
from megatron_dynemb.policies import capacity
from megatron_dynemb.records import restore, state_dicts
from megatron_dynemb.store import upload
from megatron_dynemb.table.groups import all_groups, label_of
from megatron_dynemb.table.sharded_table import ShardedTable
from megatron_dynemb.train import grad_norm, grad_sync, update


class TableOptimizer(torch.optim.Optimizer):
    """Steps tables that are placed already. Like torch's, a new one starts from fresh state."""

    def __init__(self, rules: Mapping[ShardedTable, OptimizerRule], lr: float) -> None:
        self._rules = dict(rules)
        self._tables = list(rules)
        groups = [_new_group(table, rule, lr) for table, rule in rules.items()]
        defaults: dict[str, Any] = {"lr": lr}
        if all(isinstance(rule, Adam) for rule in rules.values()):
            defaults["betas"] = Adam().betas  # schedulers that cycle the momentum look for this
        super().__init__(groups or [{"params": []}], defaults)
        for table, rule in rules.items():
            if table.shard.tiers is not None:
                table.step.end()  # the state takes a share of the budget, which moves rows
            table.shard.reset_state(rule)
            table.optimizer.hand_to(self, rule)

    def _preallocate(self) -> None:
        """Applies `Storage(reserve=True)`, now that the state's size is known. Collective."""
        reserved = [table for table in self._tables if table.spec.storage.reserve]
        with raise_on_all_ranks("reserving capacity", *all_groups(reserved)):
            for table in reserved:
                table.step.end()  # reserving moves rows
                capacity.preallocate(table)

    @property
    def _clipped(self) -> list[ShardedTable]:
        return [table for table, rule in self._rules.items() if rule.clip]

    def _finalize(self) -> None:
        if not all(table.step.finalized for table in self._tables):
            grad_sync.finalize(self._tables)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the touched rows and uses up their gradients.

        Collective. It finalizes first, if that has not been done since the last backward.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._finalize()
        groups = self._groups_by_table().items()
        update.apply(self._tables, [self._hyperparameters(table, group) for table, group in groups])
        step_guard.note_used(self._tables)
        return loss

    def _hyperparameters(self, table: ShardedTable, group: dict[str, Any]) -> kernels.step.Update:
        beta1, beta2 = group.get("betas", (0.0, 0.0))
        return kernels.step.Update(
            rule=self._rules[table]._kernel,
            time=table.clock.steps,
            grad_scale=table.total_grad_scale,
            lr=float(group["lr"]),
            weight_decay=float(group["weight_decay"]),
            eps=group.get("eps", 0.0),
            beta1=float(beta1),
            beta2=float(beta2),
            step=table.optimizer.steps + 1,
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the tables' gradients. Their rows count as untouched again, either way."""
        for table in self._tables:
            table.step.discard_gradients()

    def state_dict(self) -> dict[str, Any]:
        """torch's entries, and under "tables" the state of this rank's rows. Sends nothing."""
        kept = [
            table for table in self._groups_by_table() if not state_dicts.is_left_out(table.name)
        ]
        return {**super().state_dict(), "tables": {t.name: state_dicts.save_state(t) for t in kept}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Before or after the model's. Collective; nothing changes unless every table fits."""
        saved, groups = state_dict.get("tables", {}), self._groups_by_table()
        kept = [table for table in groups if not state_dicts.is_left_out(table.name)]
        checked = {table: state_dicts.check_state(table, saved.get(table.name)) for table in kept}
        by_name = {group.get("name"): group for group in state_dict.get("param_groups", ())}
        merged = [by_name.get(t.name, g) if t in kept else g for t, g in groups.items()]
        super().load_state_dict({"state": {}, "param_groups": merged or self.param_groups})
        for table, (steps, owned) in checked.items():
            restore.replace_state(table, owned)
            table.optimizer.restore_steps(steps)

    def _groups_by_table(self) -> dict[ShardedTable, dict[str, Any]]:
        for table in self._tables:
            if table.optimizer.owner is not self:
                raise table_error(table.name, "a newer optimizer has taken it over; use that one")
        return dict(zip(self._tables, self.param_groups, strict=False))

    def __getstate__(self) -> dict[str, Any]:
        raise TableError("the optimizer of tables cannot be copied or pickled; use state_dict()")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) >= max(len(self._tables), 1):
            raise TableError("this optimizer steps tables only; give dense parameters their own")
        super().add_param_group(param_group)


class EmbeddingOptimizer(TableOptimizer):
    """Steps all tables of a model. It shards them too, so making one is collective.

    Each table has a parameter group with its `name`, `lr` and `weight_decay`, which torch's
    schedulers drive as usual.

    Args:
        model: The model, wrapped in DDP or not. Its dense parameters need their own optimizer.
        lr: For tables that set none. A table that names no optimizer uses `Adam()`.
    """

    def __init__(self, model: Model, lr: float = 1e-3) -> None:
        shard(model)
        tables = states_of(model)
        if not tables:
            raise TableError("de.EmbeddingOptimizer got a model that has no de.Table")
        _check_argument(tables, "lr", lr)
        super().__init__({table: table.spec.optimizer or Adam() for table in tables}, lr)
        self._preallocate()

    @torch.no_grad()
    def clip_grad_norm_(
        self, max_norm: float, dense_parameters: Tensor | Iterable[Tensor] = ()
    ) -> Tensor:
        """Clips tables and dense parameters by their joint 2-norm, and returns it. Collective.

        The dense gradients must be the same on all ranks, as they are after DDP's backward.
        """
        if max_norm != torch.inf:
            _check_argument(self._tables, "max_norm", max_norm)
        self._finalize()
        dense = [dense_parameters] if isinstance(dense_parameters, Tensor) else [*dense_parameters]
        grads = [parameter.grad for parameter in dense if parameter.grad is not None]
        dense_norm = torch.nn.utils.get_total_norm(grads)
        # The wait for the tables' norms covers this copy too, if they are on its device.
        covered = bool(self._clipped) and dense_norm.device == self._tables[0].device
        dense_norm = dense_norm.to("cpu", non_blocking=covered)
        squares = sum(grad_norm.total_squares(self._clipped)) + float(dense_norm) ** 2
        norm = torch.tensor(squares**0.5, dtype=torch.float32, device="cpu")
        on_device = upload(norm, self._tables[0].device)
        torch.nn.utils.clip_grads_with_norm_(dense, max_norm, on_device)
        factor = float((max_norm / (norm + 1e-6)).clamp(max=1.0))
        for table in self._clipped:
            table.step.scale(factor)
        return on_device


def _new_group(table: ShardedTable, rule: OptimizerRule, lr: float) -> dict[str, Any]:
    group: dict[str, Any] = {"params": [], "name": table.name, "weight_decay": rule.weight_decay}
    group["lr"] = lr if rule.lr is None else rule.lr
    if not isinstance(rule, SGD):
        group["eps"] = rule.eps
    if isinstance(rule, Adam):
        group["betas"] = tuple(rule.betas)
    return group


def _check_argument(tables: Sequence[ShardedTable], name: str, value: float) -> None:
    try:
        check_number(name, value, at_least=0)
    except OptionError as problem:
        raise TableError(f"{label_of('the optimizer', tables)}: {problem}") from None
