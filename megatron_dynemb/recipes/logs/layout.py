"""Finds the separator and the header of a text file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from megatron_dynemb.recipes.logs.cells import MISSING
from megatron_dynemb.recipes.logs.columns import Request
from megatron_dynemb.recipes.logs.errors import LogError

SPACES = " "  # stands for any run of white space
# The rarer a separator is inside a cell, the earlier it comes. Hive writes \x01.
_SEPARATORS = ("::", "\x01", "\t", ";", ",", "|", SPACES)
_LIKE_A_TIME = re.compile(r"[-+]?[0-9].*|[A-Za-z]{3}.* [0-9].*[0-9]{2}.*")

Row = tuple[int, list[str]]  # the number of its first line, from 1, and its cells


@dataclass(frozen=True, kw_only=True)
class Layout:
    separator: str
    header: list[str]  # as wide as the rows
    roles: dict[str, int]
    skipped: int  # lines above the first row


def is_quoted(separator: str) -> bool:
    """Whether the file follows CSV's rules. MovieLens writes quotes in titles as they are."""
    return separator not in ("::", SPACES)


def rows_of(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[Row]:
    """The rows that are not empty. This is too slow for all of a file that has no fault."""
    if is_quoted(separator):
        reader = csv.reader(lines, delimiter=separator, strict=strict)
        split = ((reader.line_num, cells) for cells in reader)
    else:
        pattern = None if separator == SPACES else separator
        split = ((number, line.split(pattern)) for number, line in enumerate(lines, start=1))
    start = 1
    try:
        for end, cells in split:
            if any(cell.strip() for cell in cells):
                yield start, [cell.strip() for cell in cells]
            start = end + 1
    except csv.Error as error:
        raise LogError(f"line {start}: a quote is not closed where it should be") from error


def find_layout(
    lines: list[tuple[int, str]], request: Request, implied: list[str] | None
) -> Layout:
    """`lines` are numbered. `implied` is the header that files of this name leave out."""
    # Each line alone, so that a quote in a title cannot swallow the header.
    tables = {
        separator: [
            (number, cells) for number, line in lines for _, cells in rows_of([line], separator)
        ]
        for separator in _SEPARATORS
    }
    if not implied and not all(isinstance(request.wanted[role], int) for role in request.required):
        for separator, rows in tables.items():
            if layout := _under_a_header(separator, rows, request):
                return layout
    separator = max(tables, key=lambda separator: _evenness(separator, tables[separator]))
    width = _usual_width(tables[separator])
    rows = [row for row in tables[separator] if len(row[1]) == width]
    if implied is None and separator == "::" and width == 4:
        implied = ["user", "item", "rating", "timestamp"]
    if implied and len(implied) <= width:
        header = implied + [""] * (width - len(implied))
        return Layout(
            separator=separator, header=header, roles=request.match(header), skipped=rows[0][0] - 1
        )
    return _by_position(separator, rows, request)


def _under_a_header(separator: str, rows: list[Row], request: Request) -> Layout | None:
    for index, (number, cells) in enumerate(rows):
        if len(cells) < 2:  # a title such as "Product" is no header
            continue
        try:
            roles = request.match(cells)
        except LogError:
            continue
        below = rows[index + 1 :]
        width = _usual_width(below) if below else len(cells)
        # A separator may end the header but not the rows, or the rows but not the header.
        surplus = cells[width:] + [c for _, row in below[:1] for c in row[len(cells) : width]]
        if any(surplus):
            width = len(cells)
        if separator != SPACES or not below or any(len(row) == width for _, row in below):
            header = (cells + [""] * width)[:width]
            return Layout(separator=separator, header=header, roles=roles, skipped=number)
    return None


def _by_position(separator: str, rows: list[Row], request: Request) -> Layout:
    """With no names to go by, a header is a row whose time is a word."""
    # A spreadsheet pads its title to the width of the table.
    rows = [row for row in rows if sum(map(bool, row[1])) > 1] or rows
    number, cells = rows[0]
    try:
        roles = request.match(cells)
    except LogError as error:
        raise LogError(f"line {number}: {error}") from None
    time = cells[roles["time"]] if "time" in roles else None
    if time is None or not (time in MISSING or _LIKE_A_TIME.fullmatch(time)):
        return Layout(separator=separator, header=cells, roles=roles, skipped=number)
    header = [""] * len(cells)
    return Layout(
        separator=separator, header=header, roles=request.match(header), skipped=number - 1
    )


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths, key=lambda width: (width > 1, widths[width]))


def _evenness(separator: str, rows: list[Row]) -> tuple[bool, bool, int]:
    """Spaces also part dates and titles, so they count only where nothing else makes a table."""
    width = _usual_width(rows) if rows else 0
    count = sum(len(cells) == width for _, cells in rows) if width > 1 else 0
    is_table = width > 1 and 2 * count >= len(rows)
    return is_table, is_table and separator != SPACES and width > 2, count
