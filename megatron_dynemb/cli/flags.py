"""Makes a flag of each field of a `Settings` class, and applies the flags that were given."""

import argparse
import contextlib
from collections.abc import Collection, Iterator
from dataclasses import Field, fields
from typing import Any

from megatron_dynemb.cli.failure import CommandError
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.log_settings import LogConfig
from megatron_dynemb.recipes.run.settings import RecipeError, Settings, flag_of, rule_of, type_of

_METAVARS = {int: "N", float: "X", str: "NAME"}


def add_flags(group: Any, defaults: Settings, known: set[str]) -> None:
    """Adds a flag for each field. One that the user omits stays unset, for a preset to decide.

    `known` has the fields that earlier groups added. Those are only mentioned in this group's
    description, and the new ones are added to `known`.
    """
    shared = []
    for option in (option for option in fields(defaults) if rule_of(option).is_flag):
        default = getattr(defaults, option.name)
        shown = {True: "on", False: "off"}[default] if type_of(option) is bool else default
        if option.name in known:
            shared.append(flag_of(option.name) + ("" if shown is None else f" (default: {shown})"))
            group.description = f"Also takes {', '.join(shared)}."
        else:
            known.add(option.name)
            _add_flag(group, option, shown)


def add_reading_flags(
    parser: argparse.ArgumentParser, title: str = "how to read the data", but: Collection[str] = ()
) -> None:
    group = parser.add_argument_group(title, "By default it is read as the run's log was.")
    for option in fields(LogConfig):
        if rule_of(option).reads_files and option.name not in but:
            _add_flag(group, option, None)


def add_list_flags(parser: argparse.ArgumentParser) -> None:
    for option in fields(HSTUConfig):
        if option.name in ("top_k", "exclude_seen"):
            _add_flag(parser, option, "as in the run")


def _add_flag(group: Any, option: Field[Any], default: object) -> None:
    rule, kind = rule_of(option), type_of(option)
    how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    if kind is not bool:
        how = {"metavar": rule.metavar or "|".join(rule.choices) or _METAVARS[kind]}
    group.add_argument(
        flag_of(option.name),
        default=argparse.SUPPRESS,
        help=rule.meaning + ("" if default is None else f" (default: {default})"),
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
