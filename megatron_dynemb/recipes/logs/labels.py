"""Decides from a cell, such as a click, an action or a rating, whether an event is positive."""

import operator
import re

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from megatron_dynemb.recipes.logs.errors import BadValue, LogError, excerpt
from megatron_dynemb.recipes.logs.ids import normalize_action

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_NUMBER = r"[-+]?[0-9]+(?:\.[0-9]+)?"
_YES, _NO = {"1", "true", "yes", "y", "t"}, {"0", "-1", "false", "no", "n", "f", ""}
_MOST_REMEMBERED = 1000


class Positives:
    """`rule` is a list of values such as "buy,cart", a bound such as ">=4", or None for yes or no.

    An empty cell is never positive.
    """

    def __init__(self, role: str, rule: str | None) -> None:
        self._role, self._rule = role, rule
        self._bound = re.fullmatch(rf"\s*([<>]=?)\s*({_NUMBER})\s*", rule or "")
        words = [] if rule is None or self._bound else re.split("[,|]", rule)
        self._values = {normalize_action(word.strip()) for word in words}
        if any(not word or word[0] in "<>=" for word in self._values):
            raise LogError(
                f"positive values are a list like buy,cart or a bound like >=4: {rule!r}"
            )
        self._seen: set[str] = set()

    def of(self, cells: pa.Array) -> NDArray[np.bool_]:
        encoded = cells.dictionary_encode()
        answers = [self._is_positive(text) for text in encoded.dictionary.to_pylist()]
        return np.array(answers, dtype=bool)[encoded.indices.to_numpy()]

    def seen(self) -> str:
        """Lists some of the values that the cells have had."""
        return ", ".join(map(excerpt, sorted(self._seen)[:10]))

    def unseen(self) -> list[str]:
        """Returns the positive values that no cell has had."""
        return sorted(self._values - self._seen)

    def _is_positive(self, text: str) -> bool:
        value = normalize_action(text)
        if not self._values and re.fullmatch(rf"{_NUMBER}e[-+][0-9]{{2}}", value):  # as numpy saves
            value = np.format_float_positional(float(value), trim="-")
        if len(self._seen) < _MOST_REMEMBERED or value in self._values:
            self._seen.add(value)
        if self._bound:
            if value and not re.fullmatch(_NUMBER, value):
                raise BadValue(self._role, text, f"is no number to compare with {self._rule}")
            return bool(value) and _COMPARISONS[self._bound[1]](float(value), float(self._bound[2]))
        if self._rule is None and value not in _YES | _NO:
            problem = "is neither 0 nor 1. Say which values are positive, as in buy,cart or >=4"
            raise BadValue(self._role, text, problem)
        return value in (_YES if self._rule is None else self._values)
