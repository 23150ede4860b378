"""Checks of option values. Each raises `OptionError`, which the table turns into its own error."""

import math
from numbers import Integral, Real

_LARGEST_FLOAT32 = 3.4e38


class OptionError(Exception):
    """What is wrong with an option, without saying whose option it is."""


def check_number(
    name: str,
    value: object,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    below: float = math.inf,
) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise OptionError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not abs(number) <= _LARGEST_FLOAT32:
        raise OptionError(f"{name} must be finite in float32, not {value!r}")
    if number < at_least:
        raise OptionError(f"{name} must be at least {at_least}, not {value!r}")
    if number <= above:
        raise OptionError(f"{name} must be above {above}, not {value!r}")
    if number >= below:
        raise OptionError(f"{name} must be below {below}, not {value!r}")


def check_integer(name: str, value: object, low: int, high: int = 2**63 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise OptionError(f"{name} must be an integer from {low} to {high}, not {value!r}")


def check_choice(name: str, value: object, *choices: object) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices[:-1]))
        raise OptionError(f"{name} must be {listed} or {choices[-1]!r}, not {value!r}")


def check_kind(name: str, value: object, *kinds: type) -> None:
    if not isinstance(value, kinds):
        listed = " or ".join(f"de.{kind.__name__}()" for kind in kinds)
        raise OptionError(f"{name} must be {listed}, not {value!r}")
