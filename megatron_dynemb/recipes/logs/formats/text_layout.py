"""Finds a text file's separator and header in its first lines, with Python's `csv`."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from megatron_dynemb.recipes.logs.cells import MISSING
from megatron_dynemb.recipes.logs.columns import ColumnRequest
from megatron_dynemb.recipes.logs.errors import LogError

SPACES = " "  # stands for any run of white space
# The rarer a separator is inside a cell, the earlier it comes. Hive writes \x01.
_SEPARATORS = ("::", "\x01", "\t", ";", ",", "|", SPACES)
_LIKE_A_TIME = re.compile(r"[-+]?[0-9].*|[A-Za-z]{3}.* [0-9].*[0-9]{2}.*")

Row = tuple[int, list[str]]  # the number of its first line, from 1, and its cells


class Layout(NamedTuple):
    separator: str
    header: list[str]  # as wide as the rows
    roles: dict[str, int]
    skipped: int  # lines above the first row


def has_csv_quoting(separator: str) -> bool:
    """Says whether quotes enclose cells. In MovieLens's `::` files they are part of a title."""
    return separator not in ("::", SPACES)


def parse_rows(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[Row]:
    """Yields the rows that are not empty, with their line numbers. Arrow is much faster."""
    if has_csv_quoting(separator):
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
    lines: list[tuple[int, str]], request: ColumnRequest, implied: list[str] | None
) -> Layout:
    """Finds the separator and the header from a file's first lines, given with their numbers."""
    # Each line is parsed alone, so that a quote in a title cannot swallow the header.
    tables = {
        separator: [
            (number, cells) for number, line in lines for _, cells in parse_rows([line], separator)
        ]
        for separator in _SEPARATORS
    }
    if not implied and not all(isinstance(request.wanted[role], int) for role in request.required):
        for separator, rows in tables.items():
            if layout := _layout_by_names(separator, rows, request):
                return layout
    separator = max(tables, key=lambda separator: _separator_score(separator, tables[separator]))
    width = _most_common_width(tables[separator])
    rows = [row for row in tables[separator] if len(row[1]) == width]
    if implied is None and separator == "::" and width == 4:
        implied = ["user", "item", "rating", "timestamp"]
    if implied and len(implied) <= width:
        header = implied + [""] * (width - len(implied))
        return Layout(separator, header, request.match(header), skipped=rows[0][0] - 1)
    return _layout_by_positions(separator, rows, request)


def _layout_by_names(separator: str, rows: list[Row], request: ColumnRequest) -> Layout | None:
    """Takes as the header the first row that names all the required columns."""
    for index, (number, cells) in enumerate(rows):
        if len(cells) < 2:  # a title such as "Product" is no header
            continue
        try:
            roles = request.match(cells)
        except LogError:
            continue
        if all(isinstance(request.wanted.get(role), int) for role in roles):
            return None
        below = rows[index + 1 :]
        width = _most_common_width(below) if below else len(cells)
        # A separator may end the header but not the rows, or the rows but not the header.
        surplus = cells[width:] + [c for _, row in below[:1] for c in row[len(cells) : width]]
        if any(surplus):
            width = len(cells)
        if separator != SPACES or not below or any(len(row) == width for _, row in below):
            header = (cells + [""] * width)[:width]
            return Layout(separator, header, roles, skipped=number)
    return None


def _layout_by_positions(separator: str, rows: list[Row], request: ColumnRequest) -> Layout:
    """Finds columns by position, and decides whether the first row is a header."""
    # A spreadsheet pads its title to the width of the table.
    rows = [row for row in rows if sum(map(bool, row[1])) > 1] or rows
    number, cells = rows[0]
    is_data = request.is_for_events and _starts_with_an_event(rows)
    if is_data and len(cells) == 2 and request.wanted["user"] is request.wanted["item"] is None:
        request = replace(request, wanted=request.wanted | {"user": 1, "item": 2})
    try:
        roles = request.match(cells)
    except LogError as error:
        may_be_histories = is_data and request.shape is None
        advice = ". If a line is a user and their items, give the shape: histories"
        raise LogError(f"line {number}: {error}{advice * may_be_histories}") from None
    if "time" in roles:
        is_data = (time := cells[roles["time"]]) in MISSING or bool(_LIKE_A_TIME.fullmatch(time))
    elif "label" in roles:
        is_data |= _is_a_label(
            cells[roles["label"]], [row[roles["label"]] for _, row in rows if row != cells]
        )
    is_data |= request.has_header is False
    if not is_data:
        return Layout(separator, cells, roles, skipped=number)
    header = [""] * len(cells)
    return Layout(separator, header, request.match(header), skipped=number - 1)


def _is_a_label(cell: str, below: list[str]) -> bool:
    return (
        cell in below
        or re.fullmatch(r"-?[0-9.]*|true|false|yes|no|[ynft]", cell.lower()) is not None
    )


def _starts_with_an_event(rows: list[Row]) -> bool:
    """A header's first two cells have no digit, and do not come again in their columns."""
    (_, first), *others = rows
    return any(
        re.search("[0-9]", cell) or any(row[at] == cell for _, row in others if row != first)
        for at, cell in enumerate(first[:2])
    )


def _most_common_width(rows: list[Row]) -> int:
    widths = Counter(len(cells) for _, cells in rows)
    return max(widths, key=lambda width: (width > 1, widths[width]))


def _separator_score(separator: str, rows: list[Row]) -> tuple[bool, bool, int]:
    """Rates a separator by how many rows it gives the same width.

    Spaces also occur inside dates and titles, so they win only if nothing else gives a table.
    """
    width = _most_common_width(rows) if rows else 0
    count = sum(len(cells) == width for _, cells in rows) if width > 1 else 0
    is_table = width > 1 and 2 * count >= len(rows)
    return is_table, is_table and separator != SPACES and width > 2, count
