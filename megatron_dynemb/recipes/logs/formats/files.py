"""Finds a log's files and its item file, and opens each with the reader for its format."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import PurePath

import pyarrow as pa

from megatron_dynemb.errors import TableError
from megatron_dynemb.files import Location, PathOrUrl, locate, stamp_of
from megatron_dynemb.recipes.logs.columns import ColumnRequest
from megatron_dynemb.recipes.logs.errors import LogError
from megatron_dynemb.recipes.logs.formats.downloads import Downloads
from megatron_dynemb.recipes.logs.formats.history_file import HistoryFile, has_histories
from megatron_dynemb.recipes.logs.formats.json_file import JsonFile
from megatron_dynemb.recipes.logs.formats.lines import Lines
from megatron_dynemb.recipes.logs.formats.parquet_file import ParquetFile
from megatron_dynemb.recipes.logs.formats.text_file import TextFile
from megatron_dynemb.recipes.logs.formats.typed_file import TypedFile

File = TextFile | TypedFile

# Any other file in a folder is read or refused, so that no events are silently lost.
_NOT_DATA = re.compile(
    r"[._].*|~\$.*|(readme|licen[cs]e|notice|changelog|checksums?)(\.\w+)?|thumbs\.db|desktop\.ini"
    r"|(.*[._-])?(manifest|metadata|schema)(\.json)?"
    r"|.*\.(md|rst|pdf|html|crc|md5|sha\d+|ya?ml|py|sh|sql|ipynb|png|jpg)",
    re.IGNORECASE,
)
_COMPRESSED = r"(\.gz|\.bz2|\.zst)?"
# The events of MovieLens and RecBole, and the name of the file beside them that has the items.
_ITEM_FILES = {
    rf"ratings\.(dat|csv){_COMPRESSED}": r"movies.\1",
    rf"(u)\.data{_COMPRESSED}": r"\1.item",
    rf"(.*?)(\.(?:train|valid|test|part\d+))?\.inter{_COMPRESSED}": r"\1.item",
}
_IMPLIED_HEADERS = {
    "u.data": ["user", "item", "rating", "timestamp"],
    "u.item": ["item", "title"],
    "movies.dat": ["item", "title", "genres"],
}


def located(path: PathOrUrl) -> Location:
    """Returns a `Path` or a `Url`, and raises `LogError` for a URL that cannot be opened."""
    try:
        return locate(path)
    except TableError as error:
        raise LogError(str(error)) from None


def log_files(path: Location) -> list[Location]:
    """Returns the file itself, or a folder's data files with part-9 before part-10."""
    with errors_with_path(path):
        if not path.exists():
            raise LogError("there is no such file or folder")
        if not path.is_dir():
            return [path]
        files = list(_walk(path))
    # MovieLens and RecBole keep users, items and tags beside the events.
    beside = [file for file in files if file.parent == path]
    known = [f for f in beside if ".inter" in PurePath(f.name).suffixes or item_file(f)]
    if not files:
        raise LogError(f"{path}: the folder has no data files")
    return known or files


def events_and_items(
    path: PathOrUrl, items: PathOrUrl | None
) -> tuple[list[Location], Location | None]:
    """Returns a log's files, and its file of items: the one that is given, or one beside it."""
    paths = log_files(located(path))
    item_path = item_file(paths[0]) if items is None else located(items)
    if item_path:
        paths = [file for file in paths if file.resolve() != item_path.resolve()] or paths
    return paths, item_path


def stamps_of(path: PathOrUrl) -> list[object]:
    """Returns what changes when a log's files do, without reading them."""
    files = log_files(located(path))
    stamps: list[object] = []
    for file in filter(None, [*files, item_file(files[0])]):
        with errors_with_path(file):
            stamps.append((str(file), stamp_of(file)))
    return stamps


def item_file(events: Location) -> Location | None:
    """Finds the item file that MovieLens or RecBole keeps beside this file of events."""
    for pattern, template in _ITEM_FILES.items():
        if match := re.fullmatch(pattern, events.name):
            for packed in ("", ".gz", ".bz2", ".zst"):
                path = events.parent / (match.expand(template) + packed)
                with errors_with_path(path):
                    if path.is_file():
                        return path
    return None


def open_file(path: Location, request: ColumnRequest, downloads: Downloads) -> File:
    with errors_with_path(path):
        if path.exists() and not path.is_file():
            raise LogError("this is not a regular file. Save its contents to one")
        local = downloads.local(path)
        with local.open("rb") as file:
            if file.read(4) == b"PAR1":
                return ParquetFile(path, local, request)
        lines = Lines(local)
        first = lines.head[0][1].lstrip() if lines.head else ""
        if "\0" in first or re.match(r"\[\s*(\{|$)", first):
            raise LogError("this is not CSV, JSON lines or Parquet. Unpack it, or save it as one")
        if first.startswith("{"):
            return JsonFile(path, lines, request)
        if request.shape == "histories" or (
            request.shape is None
            and request.is_for_events
            and not any(request.wanted.values())
            and has_histories(lines)
        ):
            return HistoryFile(path, lines, request)
        implied = _IMPLIED_HEADERS.get(re.sub(f"{_COMPRESSED}$", "", path.name))
        return TextFile(path, lines, request, implied or _criteo_header(lines))


def _criteo_header(lines: Lines) -> list[str] | None:
    """Criteo's click logs have no header. Their test files have no label either."""
    numbers, ids = (f"I{n}" for n in range(1, 14)), (f"C{n}" for n in range(1, 27))
    line = re.sub("[,;]", "\t", lines.head[0][1].replace('"', "")) if lines.head else ""
    for label, first in ((["label"], r"[01](\.0)?\t"), ([], "")):
        pattern = first + r"(-?[0-9.]*\t){13}([0-9a-f]{8})?(\t([0-9a-f]{8})?){25}\r?\n?"
        if re.fullmatch(pattern, line):
            return [*label, *numbers, *ids]
    return None


@contextlib.contextmanager
def errors_with_path(path: Location) -> Iterator[None]:
    """Turns any error in reading a file into a `LogError` that starts with its path."""
    try:
        yield
    except LogError as error:
        joint = ", " if str(error).startswith(("line ", "row ", "column ")) else ": "
        raise LogError(f"{path}{joint}{error}") from None
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise LogError(
            f"{path}: cannot read it: {getattr(error, 'strerror', 0) or error}"
        ) from error


def _walk(folder: Location) -> Iterator[Location]:
    for path in sorted(folder.iterdir(), key=_natural_sort_key):
        if not _NOT_DATA.fullmatch(path.name):
            yield from _walk(path) if path.is_dir() else [path]


def _natural_sort_key(path: Location) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path.name), path.name
