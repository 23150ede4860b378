"""How a table's rows are updated. Each rule is torch's formula, applied to touched rows only."""

from dataclasses import dataclass
from typing import ClassVar

from megatron_dynemb.config.checks import OptionError, check_choice, check_number


@dataclass(frozen=True, kw_only=True)
class _Rule:
    _kernel: ClassVar[str]

    lr: float | None = None
    """Unset, it is the learning rate of the optimizer that steps the table."""
    weight_decay: float = 0.0
    clip: bool = True
    """False keeps the table out of the global gradient norm and its clip."""

    def _check(self) -> None:
        kind = type(self).__name__
        if self.lr is not None:
            check_number(f"{kind}.lr", self.lr, at_least=0)
        check_number(f"{kind}.weight_decay", self.weight_decay, at_least=0)
        check_choice(f"{kind}.clip", self.clip, True, False)


@dataclass(frozen=True, kw_only=True)
class SGD(_Rule):
    """`torch.optim.SGD` without momentum."""

    _kernel = "SGD"

    def _state(self, dim: int) -> tuple[int, float]:
        """The floats of state that each row has, and their first value."""
        return 0, 0.0


@dataclass(frozen=True, kw_only=True)
class Adam(_Rule):
    """`torch.optim.AdamW`: the decay is decoupled. The step count belongs to the table."""

    _kernel = "Adam"

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def _check(self) -> None:
        super()._check()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise OptionError(f"Adam.betas must be two numbers, not {self.betas!r}")
        for beta in self.betas:
            check_number("Adam.betas", beta, at_least=0, below=1)
        check_number("Adam.eps", self.eps, above=0)

    def _state(self, dim: int) -> tuple[int, float]:
        return 2 * dim, 0.0


@dataclass(frozen=True, kw_only=True)
class _Adagrad(_Rule):
    eps: float = 1e-10
    initial_accumulator_value: float = 0.0

    def _check(self) -> None:
        super()._check()
        kind = type(self).__name__
        check_number(f"{kind}.eps", self.eps, above=0)
        start = self.initial_accumulator_value
        check_number(f"{kind}.initial_accumulator_value", start, at_least=0)


@dataclass(frozen=True, kw_only=True)
class Adagrad(_Adagrad):
    """`torch.optim.Adagrad`: the decay is added to the gradient."""

    _kernel = "Adagrad"

    def _state(self, dim: int) -> tuple[int, float]:
        return dim, self.initial_accumulator_value


@dataclass(frozen=True, kw_only=True)
class RowWiseAdagrad(_Adagrad):
    """Adagrad with one accumulator for each row, which sums the row's mean squared gradient."""

    _kernel = "RowWiseAdagrad"

    def _state(self, dim: int) -> tuple[int, float]:
        return 1, self.initial_accumulator_value


OptimizerRule = SGD | Adam | Adagrad | RowWiseAdagrad
