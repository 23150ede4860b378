"""Decides what each column of a table is: a label, a number, an id or a list of ids."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.recipes.logs.cells import full_match, is_list, text_of
from megatron_dynemb.recipes.logs.columns import ColumnRequest, is_label_name
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.ranking.config import RankConfig
from megatron_dynemb.recipes.ranking.data.cells import has_lists, mostly_numbers, numbers_of

MOST_LABELS = 16
_ID_NAME = re.compile(r"(.*[\W_])?(id|ids|key|code|zip|hash)|.*[a-z]I[dD]s?|.*:token|C[0-9]+")
_INDEX_NAME = re.compile(r"Unnamed: [0-9]+|__index_level_[0-9]+__|index|level_0")
_TIME_NAME = re.compile(r"(.*[\W_])?(time|timestamp|date|ts|at)", re.IGNORECASE)
_DATE = r"([0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{1,2}[/.][0-9]{1,2}[/.][0-9]{2,4})([ T].*)?"
_LONGEST_ID = 64
_OTHERS = "others"


@dataclass(frozen=True, kw_only=True)
class Label:
    column: str
    rule: str | None
    """Which values are positive, as `Positives` takes it."""

    @property
    def name(self) -> str:
        rule = self.rule or ""
        return re.sub(":(token|float)$", "", self.column) + "=" * (rule[:1] not in "<>") + rule


@dataclass(frozen=True, kw_only=True)
class Schema:
    """Columns by name. In a file with no header, a column's name is its position."""

    labels: list[Label]
    roles: dict[str, str]
    """The columns of the "user", the "item", the "time" and the "action", where there are any."""
    numbers: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each with the mean and the deviation that its `numbers_of` had in the first rows."""
    ids: list[str] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    has_header: bool = True

    @property
    def features(self) -> list[str]:
        return [*self.numbers, *self.ids, *self.lists]

    def in_words(self) -> str:
        kinds = {
            "Labels": [label.name for label in self.labels],
            "Columns": [f"{role} = {name}" for role, name in self.roles.items()],
            "Numbers": [*self.numbers],
            "Ids": self.ids,
            "Lists of ids": self.lists,
            "Left out": self.ignored,
        }
        return "\n".join(f"{kind}: {', '.join(names)}" for kind, names in kinds.items() if names)


def names_of(header: Sequence[str]) -> list[str]:
    return [name or str(at + 1) for at, name in enumerate(header)]


def position_of(column: str, header: Sequence[str], what: str) -> int:
    """Finds the column of a flag, in which a number is a position."""
    wanted = int(column) if column.isdecimal() else column
    return ColumnRequest({what: wanted}, (what,)).match(header)[what]


def labels_and_roles(header: Sequence[str], config: RankConfig) -> Schema:
    """Returns what the header alone decides. Raises `LogError` if it has no label."""
    names = names_of(header)
    labels = [
        Label(
            column=names[position_of(column.strip(), header, "label")], rule=rule or config.positive
        )
        for column, rule in map(_column_and_rule, _listed(config.label_column))
    ]
    given = {role: getattr(config, f"{role}_column") for role in ("user", "item", "time", "action")}
    wanted = {r: int(c) if c and c.isdecimal() else c for r, c in given.items() if c != "none"}
    required = tuple(role for role, column in wanted.items() if column)
    roles = {role: names[at] for role, at in ColumnRequest(wanted, required).match(header).items()}
    if not labels and config.positive and "action" in roles:
        labels = [Label(column=roles["action"], rule=config.positive)]
    labels = labels or [Label(column=n, rule=config.positive) for n in names if is_label_name(n)]
    if not labels:
        raise LogError(
            f"found no label among {', '.join(map(repr, names[:30]))}. "
            "Give the label column, as in clicked,liked or 'rating>=4'"
        )
    if len({label.name for label in labels}) < len(labels) or len(labels) > MOST_LABELS:
        raise LogError(f"there may be up to {MOST_LABELS} labels, and each only once")
    return Schema(labels=labels, roles=roles, has_header=any(header))


def inferred(header: Sequence[str], sample: Mapping[str, pa.Array], config: RankConfig) -> Schema:
    """Guesses the kind of each column that no flag names, from its name and its first cells."""
    schema, names = labels_and_roles(header, config), names_of(header)
    if len(set(names)) < len(names):
        raise LogError(f"two columns are called {max(names, key=names.count)!r}. Rename one")
    taken = {label.column for label in schema.labels} | {*schema.roles.values()}
    given: dict[str, str] = {}
    for kind in ("number", "id", "list", "ignore"):
        for name in _named(getattr(config, f"{kind}_columns"), header, kind):
            if name in taken or given.setdefault(name, kind) != kind:
                raise LogError(f"the column {name!r} is in --{kind}-columns, and has another use")
    only_named = _OTHERS in _listed(config.ignore_columns)
    for name in (name for name in names if name not in taken):
        is_index = _INDEX_NAME.fullmatch(name) or (schema.has_header and name not in header)
        if name not in given and "time" not in schema.roles and config.time_column is None:
            _check_is_no_time(name, sample[name])
        kind = given.get(name) or (
            "ignore" if only_named or is_index else _guess(name, sample[name])
        )
        if kind == "number":
            values = numbers_of(name, sample[name])
            values = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
            schema.numbers[name] = (
                float(values.mean()),
                float(values.std()) if np.ptp(values) else 1.0,
            )
        else:
            {"id": schema.ids, "list": schema.lists, "ignore": schema.ignored}[kind].append(name)
    return schema


def _check_is_no_time(name: str, cells: pa.Array) -> None:
    """If it were, the order of the file would put later examples before earlier ones."""
    if _TIME_NAME.fullmatch(name) or _has_dates(cells):
        advice = "give it as --time-column, or pass --time-column none"
        raise LogError(f"the column {name!r} could be the time: {advice}")


def _has_dates(cells: pa.Array) -> bool:
    if pa.types.is_nested(cells.type) or pa.types.is_temporal(cells.type):
        return pa.types.is_temporal(cells.type)
    return 2 * full_match(text_of(cells), _DATE).true_count > len(cells)


def _guess(name: str, cells: pa.Array) -> str:
    if is_label_name(name):  # It could give the answer away.
        return "ignore"
    if is_list(cells):
        return "list"
    if pa.types.is_nested(cells.type) or _has_dates(cells):
        return "ignore"
    text = text_of(cells)
    if name.endswith(":token_seq") or has_lists(text):
        return "list"
    if not (_ID_NAME.fullmatch(name) or _ID_NAME.fullmatch(name.lower())) and mostly_numbers(text):
        return "number"
    return "ignore" if pc.mean(pc.utf8_length(text)).as_py() > _LONGEST_ID else "id"


def _named(flag: str | None, header: Sequence[str], kind: str) -> list[str]:
    columns = []
    for word in (word for word in _listed(flag) if (kind, word) != ("ignore", _OTHERS)):
        span = word not in header and re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", word)
        columns += [*map(str, range(int(span[1]), int(span[2]) + 1))] if span else [word]
    return [names_of(header)[position_of(column, header, kind)] for column in columns]


def _listed(flag: str | None) -> list[str]:
    return [word.strip() for word in (flag or "").split(",") if word.strip()]


def _column_and_rule(label: str) -> tuple[str, str]:
    if "!=" in label or "<>" in label:
        raise LogError(f"in the label {label!r}, list the positive values, as in event=click|buy")
    column, rule = re.split("(?=[<>=])|$", label, maxsplit=1)
    return column, rule.lstrip("=")
