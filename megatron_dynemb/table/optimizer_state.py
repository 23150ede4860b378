"""What a table knows of its optimizer. The state of each row is a field of the shard."""

import weakref
from typing import Any

from megatron_dynemb.config import OptimizerRule
from megatron_dynemb.store import Records


class OptimizerState:
    """It lasts until another optimizer takes the table over.

    Attributes:
        rule: None until there is an optimizer.
        steps: Those that this optimizer has taken, for Adam's bias correction.
        unmatched_states: Row states that were loaded before their rows. They wait until a step.
    """

    def __init__(self) -> None:
        self._owner: weakref.ref[Any] | None = None
        self.rule: OptimizerRule | None = None
        self.steps = 0
        self.unmatched_states: list[Records] = []

    @property
    def owner(self) -> Any:
        """The optimizer that steps the table, or None if there is none or it has been freed."""
        return None if self._owner is None else self._owner()

    def hand_to(self, owner: object, rule: OptimizerRule) -> None:
        self._owner, self.rule, self.steps, self.unmatched_states = weakref.ref(owner), rule, 0, []

    def count_step(self) -> None:
        self.steps, self.unmatched_states = self.steps + 1, []

    def restore_steps(self, steps: int) -> None:
        self.steps = steps

    def keep_unmatched(self, states: list[Records]) -> None:
        self.unmatched_states = states
