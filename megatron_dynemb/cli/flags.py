"""Makes a flag of each field of a `Settings` class, and applies the flags that were given."""

import argparse
import contextlib
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from megatron_dynemb.cli.failure import CommandError
from megatron_dynemb.recipes.run.settings import RecipeError, Settings, flag_of, rule_of, type_of

_METAVARS = {int: "N", float: "X", str: "NAME"}


def add_flags(group: Any, defaults: Settings, known: set[str]) -> None:
    """Adds a flag for each field. One that the user omits stays unset, for a preset to decide.

    `known` has the fields that earlier groups added. Those are only mentioned in this group's
    description, and the new ones are added to `known`.
    """
    shared = []
    for option in fields(defaults):
        rule, kind, default = rule_of(option), type_of(option), getattr(defaults, option.name)
        shown = {True: "on", False: "off"}[default] if kind is bool else default
        if option.name in known:
            shared.append(f"{flag_of(option.name)} (default: {shown})")
            group.description = f"Also takes {', '.join(shared)}."
            continue
        known.add(option.name)
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is not bool:
            how = {"metavar": rule.metavar or "|".join(rule.choices) or _METAVARS[kind]}
        group.add_argument(
            flag_of(option.name),
            default=argparse.SUPPRESS,
            help=rule.meaning + ("" if shown is None else f" (default: {shown})"),
            **how,
        )


@contextlib.contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise CommandError(str(error), status=2) from None


def given_values(settings: Settings, arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of `settings` that the user gave, converted to their types.

    A value that does not convert stays text, so that `Settings` can say what it expected.
    """
    given = {}
    for option in fields(settings):
        if option.name in arguments:
            given[option.name] = getattr(arguments, option.name)
            with contextlib.suppress(ValueError):
                given[option.name] = type_of(option)(given[option.name])
    return given
