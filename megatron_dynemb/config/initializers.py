"""The distributions of a key's initial value."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from megatron_dynemb.config.checks import OptionError, check_number


class Curve(NamedTuple):
    """Every distribution, in the form that `Init` in csrc/common/init.h evaluates."""

    bell: bool = False
    centre: float = 0.0
    radius: float = 1.0
    shift: float = 0.0
    scale: float = 1.0
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Uniform:
    low: float = -0.05
    high: float = 0.05

    def _check(self) -> None:
        check_number("Uniform.low", self.low)
        check_number("Uniform.high", self.high, at_least=self.low)

    def _curve(self) -> Curve:
        middle, half = (self.low + self.high) / 2, (self.high - self.low) / 2
        return Curve(shift=middle, scale=half, low=self.low, high=self.high)


@dataclass(frozen=True, kw_only=True)
class Normal:
    mean: float = 0.0
    std: float = 0.02

    def _check(self) -> None:
        check_number("Normal.mean", self.mean)
        check_number("Normal.std", self.std, at_least=0)

    def _curve(self) -> Curve:
        return Curve(bell=True, shift=self.mean, scale=self.std)


@dataclass(frozen=True, kw_only=True)
class TruncatedNormal:
    """A normal restricted to values from `low` to `high`: by default, the mean +- 2 `std`."""

    mean: float = 0.0
    std: float = 0.02
    low: float | None = None
    high: float | None = None

    def _check(self) -> None:
        check_number("TruncatedNormal.mean", self.mean)
        check_number("TruncatedNormal.std", self.std, above=0)
        for name, bound in (("low", self.low), ("high", self.high)):
            if bound is not None:
                check_number(f"TruncatedNormal.{name}", bound)
        # float32 cannot tell the quantiles of a thinner slice apart.
        if self._curve().radius < 1e-4:
            raise OptionError(f"{self} keeps less than 0.01% of the normal; widen low and high")

    def _curve(self) -> Curve:
        low = self.mean - 2 * self.std if self.low is None else self.low
        high = self.mean + 2 * self.std if self.high is None else self.high
        a, b = (math.erf((x - self.mean) / (self.std * math.sqrt(2))) for x in (low, high))
        return Curve(True, (a + b) / 2, (b - a) / 2, self.mean, self.std, low, high)


@dataclass(frozen=True, kw_only=True)
class Constant:
    value: float = 0.0

    def _check(self) -> None:
        check_number("Constant.value", self.value)

    def _curve(self) -> Curve:
        return Curve(shift=self.value, scale=0.0)


Initializer = Uniform | Normal | TruncatedNormal | Constant
