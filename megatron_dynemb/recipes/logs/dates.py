"""One spelled-out day, with what surrounds a time of day: AM or PM, a weekday and a zone."""

import re
from dataclasses import dataclass
from datetime import date

from megatron_dynemb.recipes.logs.columns import DATE_ORDERS

_MONTHS = "january february march april may june july august september october november december"
_MONTH_OF = {
    name[:letters]: number
    for number, name in enumerate(_MONTHS.split(), start=1)
    for letters in (3, 4, len(name))
}
_FILLER = re.compile(r"(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?|st|nd|rd|th|t|at|of")
_AFTER_CLOCK = re.compile(
    r"\s*(?:(?P<half>[ap])\.?m\b\.?)?\s*(?P<utc>(?:z|utc|gmt)\b)?\s*"
    r"(?:(?P<sign>[+-])(?P<hours>[01]?[0-9]):?(?P<minutes>[0-5][0-9])?(?![0-9]))?"
    r"(?:\s*(?:\(.*\)|\[.*\]))?(?P<rest>.*)",
    re.DOTALL,
)
_EPOCH = date(1970, 1, 1).toordinal()


@dataclass(frozen=True)
class Day:
    days: dict[str, int]  # since 1970, for each date order under which the text is a date
    half: str | None  # "a" or "p"
    offset: int | None  # seconds ahead of UTC


def parse_day(before: str, after: str, order: str | None) -> Day:
    """Read the text on both sides of a time of day. `days` is empty if it is no date."""
    suffix = _AFTER_CLOCK.fullmatch(after.lower())
    assert suffix is not None
    offset = 0 if suffix["utc"] else None
    if suffix["sign"]:
        offset = int(suffix["hours"]) * 3600 + int(suffix["minutes"] or 0) * 60
        offset *= -1 if suffix["sign"] == "-" else 1
    text = f"{before.lower()} {suffix['rest']}"
    words = [w for w in re.findall(r"[0-9]+|[^\W\d_]+|:", text) if not _FILLER.fullmatch(w)]
    if len(words) == 1 and len(words[0]) == 8:
        words = [words[0][:4], words[0][4:6], words[0][6:]]
    days = {}
    if len(words) == 3:
        dotted = re.search(r"[0-9]\. ?[0-9]+\. ?[0-9]", text) is not None
        for choice in (order,) if order else DATE_ORDERS:
            day = _day(words, _order_of(words, choice, dotted and not order))
            if day is not None:
                days[choice] = day
    return Day(days, suffix["half"], offset)


def _order_of(words: list[str], choice: str, dotted: bool) -> str:
    """The order that the spelling settles, or else `choice`."""
    if words[0].isdigit() and len(words[0]) == 4:
        return "ymd"
    if words[0] in _MONTH_OF:
        return "mdy"
    # No country puts the month first between dots.
    if (words[1] in _MONTH_OF or dotted) and (choice != "ymd" or len(words[2]) == 4):
        return "dmy"
    return choice


def _day(words: list[str], order: str) -> int | None:
    part = dict(zip(order, words, strict=True))
    if len(part["y"]) not in (2, 4) or len(part["d"]) > 2:
        return None
    try:
        year = int(part["y"])
        if len(part["y"]) == 2:
            year += 1900 if year >= 69 else 2000  # as POSIX does
        month = _MONTH_OF.get(part["m"]) or int(part["m"])
        return date(year, month, int(part["d"])).toordinal() - _EPOCH
    except (ValueError, OverflowError):
        return None
