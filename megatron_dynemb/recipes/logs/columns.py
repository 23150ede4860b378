"""Finds the column for each role. A role is what a column means: user, item, time and so on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_dynemb.recipes.logs.errors import LogError, excerpt

DATE_ORDERS = ("dmy", "mdy", "ymd")
TIME_UNITS = ("days", "s", "ms", "us", "ns")
SHAPES = ("events", "histories")
EVENT_ROLES = ("user", "item", "time")
ITEM_ROLES = ("category", "name")
FEATURE = "feature "
"""With a column's name, it is the role of a column whose cells keep their type."""

# For each role, groups of names in order of preference, as `normalize_name` writes them.
_USUAL_NAMES = {
    "user": (
        "userid uid customerid visitorid householdid householdkey reviewerid memberid clientid "
        "accountid shopperid buyerid custid",
        "user customer visitor household reviewer member client username",
        "sessionid session",
    ),
    "item": (
        "itemid iid productid movieid articleid songid trackid bookid videoid contentid "
        "businessid gameid newsid",
        "sku skuid asin isbn stockcode productcode itemcode",
        "item product movie article song track book video",
        "parentasin",
    ),
    "time": (
        "timestamp ts datetime eventtime eventtimestamp transactiontimestamp unixtime "
        "unixtimestamp unixreviewtime timestampms tsms timems epoch",
        "time",
        "date eventdate orderdate purchasedate transactiondate invoicedate createdat tdat",
    ),
    "action": ("action actiontype eventtype behaviortype behavior", "event", "rating"),
    "category": (
        "category categories productcategory itemcategory genre genres",
        "categoryid",
        "class",
    ),
    "name": ("itemname productname itemtitle producttitle movietitle", "title", "name"),
}
_LABEL_NAME = re.compile(
    "(is|has|was)?(label|target|click(ed)?|liked?|buy|bought|purchased?|conver(ted|sion))"
)


@dataclass(frozen=True, kw_only=True)
class Columns:
    """How to read a log. A column is a name, or a position counted from 1.

    A column left at None is found by its usual names. "" turns an optional column off. With no
    time, the events are in the order of the files.
    """

    user: str | int | None = None
    item: str | int | None = None
    time: str | int | None = None
    action: str | int | None = None
    category: str | int | None = None
    name: str | int | None = None
    basket: str | int | None = None
    date_order: str | None = None  # one of DATE_ORDERS, for dates such as 01/02/2024
    time_unit: str | None = None  # one of TIME_UNITS, for times that are numbers
    same_time_is_basket: bool = True  # False: each event stands alone, and ties keep file order
    drop_missing: bool = False  # leave out rows with no user, item, time or basket
    label: str | int | None = None  # only the rows that it calls positive are events
    positive: str | None = None  # of the label, or else the action: "buy,cart" or ">=4"
    shape: str | None = None  # one of SHAPES: what a line of a text file holds
    merge_categories: bool = True  # those that differ only in letter case

    def __post_init__(self) -> None:
        choices = {"date_order": DATE_ORDERS, "time_unit": TIME_UNITS, "shape": SHAPES}
        for option, allowed in choices.items():
            if (value := getattr(self, option)) not in (None, *allowed):
                raise LogError(f"{option} must be one of {', '.join(allowed)}, found {value!r}")
        if self.basket not in (None, "") and not self.same_time_is_basket:
            raise LogError("events cannot both stand alone and have a basket column: choose one")

    def wanted(self, *roles: str) -> dict[str, str | int | None]:
        """Returns the column of each role that is not turned off. Text like "3" is a position."""
        wanted = {}
        for role in roles:
            column = getattr(self, role)
            if isinstance(column, str) and column.isdecimal():
                column = int(column)
            if column != "" or role in ("user", "item"):
                wanted[role] = column
        return wanted


@dataclass(frozen=True)
class ColumnRequest:
    """The roles to look for in one file. A file that lacks a `required` one is refused."""

    wanted: dict[str, str | int | None]
    required: tuple[str, ...]
    shape: str | None = None
    has_header: bool | None = None
    """False if the first row is known to be data."""

    @property
    def is_for_events(self) -> bool:
        return "user" in self.required

    def match(self, header: Sequence[str]) -> dict[str, int]:
        """Returns the index of each role's column, or raises `LogError`."""
        found = self._match_given(header)
        for role in self.wanted:
            if self.wanted[role] is None:
                found |= self._match_usual_names(role, header, taken=set(found.values()))
        # A column that is not understood could be the time.
        others = (name for at, name in enumerate(header) if at not in found.values())
        has_no_times = self.wanted.get("time") is None and all(map(is_label_name, others))
        for role in self.required:
            if role not in found and not (role == "time" and has_no_times):
                given = self.wanted[role]
                problem = f"{role} column" if given is None else f"column {given!r} for the {role}"
                raise LogError(
                    f"found no {problem} among {listed(header)}. "
                    f"Give the {role} column's name, or its position from 1"
                    + (", or say that there are no times" if role == "time" else "")
                )
        # A column called "time" beside one called "date" may hold only the time of day.
        names = [normalize_name(name) for name in header]
        if "time" in found and names[found["time"]] == "time" and "date" in names:
            found["date"] = names.index("date")
        return found

    def _match_given(self, header: Sequence[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        for role, column in self.wanted.items():
            if isinstance(column, int):
                indices = [column - 1] if 1 <= column <= len(header) else []
            elif column:
                indices = [i for i, name in enumerate(header) if name == column] or [
                    i
                    for i, name in enumerate(header)
                    if normalize_name(name) == normalize_name(column) != ""
                ]
            else:
                continue
            found |= _at_most_one(role, indices, header)
        events = [found[role] for role in EVENT_ROLES if role in found]
        if len(set(events)) < len(events):
            raise LogError("the user, the item and the time must be three different columns")
        return found

    def _match_usual_names(
        self, role: str, header: Sequence[str], taken: set[int]
    ) -> dict[str, int]:
        for group in _USUAL_NAMES.get(role, ()):
            names = group.split()
            indices = [
                i for i, n in enumerate(header) if normalize_name(n) in names and i not in taken
            ]
            if indices:
                return _at_most_one(role, indices, header)
        return {}


def normalize_name(name: str) -> str:
    """Lowercases a column's name, and drops spaces, punctuation and RecBole's type suffix."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.strip().casefold())


def is_usual_name(role: str, name: str) -> bool:
    return any(normalize_name(name) in group.split() for group in _USUAL_NAMES[role])


def is_label_name(name: str) -> bool:
    return _LABEL_NAME.fullmatch(normalize_name(name)) is not None


def _at_most_one(role: str, indices: list[int], header: Sequence[str]) -> dict[str, int]:
    if len(indices) > 1:
        choices = " or ".join(f"{excerpt(header[i])} (column {i + 1})" for i in indices)
        raise LogError(f"the {role} could be {choices}. Give the {role} column's name or position")
    return {role: indices[0]} if indices else {}


def listed(header: Sequence[str]) -> str:
    return ", ".join(map(excerpt, header[:30])) + (", ..." if len(header) > 30 else "")
