"""Collects the settings that a run's data decides, each with its reason."""

from collections.abc import Mapping
from typing import Any

from megatron_dynemb.recipes.run.settings import RunConfig, flag_of


class Choices:
    """The settings that the user has `given` stand as they are. `values` has both."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.values, self._given = dict(given), given
        self._lines = ["Settings from the data, which any flag overrides:"]

    def add(self, reason: str, **settings: Any) -> None:
        chosen = {name: value for name, value in settings.items() if name not in self._given}
        self.values |= chosen
        if flags := " ".join(_as_flag(*each) for each in chosen.items()):
            self._lines.append(f"  {reason}:\n    {flags}")

    def applied_to(self, start: RunConfig) -> tuple[RunConfig, str]:
        """Returns the settings, and a text that says what was chosen and why."""
        chosen = {name: value for name, value in self.values.items() if name not in self._given}
        return start.with_chosen(chosen), "\n".join(self._lines)


def _as_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_of(name if value else f"no_{name}")
    return f"{flag_of(name)} {value:g}" if isinstance(value, float) else f"{flag_of(name)} {value}"
