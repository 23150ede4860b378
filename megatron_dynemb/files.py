"""Names files by path or by fsspec URL, and makes them appear whole. It does not import torch.

`locate` returns a `Path` or a `Url`. A `Url` has the methods of `Path` that this package needs, so
most code takes a `Location` and never asks which it has.
"""

import errno
import io
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from megatron_dynemb.errors import TableError

UNFINISHED = ".unfinished"
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]*://")
_URL_THROUGH_PATHLIB = re.compile(r"([A-Za-z][\w+.-]+):/")


@dataclass(frozen=True)
class Url:
    """A file or a folder on an fsspec file system. Whatever goes wrong there is an `OSError`.

    On an object store, a folder exists only while it has files.

    Attributes:
        text: The whole URL, which `str` returns.
        fs, key: The file system and the path within it, for libraries that take those.
    """

    text: str
    fs: Any = field(compare=False, repr=False)
    key: str = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(posixpath.join(self.text, name), self.fs, posixpath.join(self.key, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> "Url":
        return Url(self.text.removesuffix(f"/{self.name}"), self.fs, posixpath.dirname(self.key))

    def resolve(self) -> "Url":
        """Returns the URL in the form that its file system prefers, so that two can be compared."""
        return Url(self.fs.unstrip_protocol(self.key), self.fs, self.key)

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() == "file"

    def iterdir(self) -> Iterator["Url"]:
        keys = {key.rstrip("/") for key in self._call("ls", self.key, detail=False)}
        # Some tools mark a folder with an empty object of its name, which is listed too.
        return (self / posixpath.basename(key) for key in sorted(keys - {self.key}))

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Makes the folder where the file system has folders. It never makes a bucket."""
        if "/" not in self.key.strip("/"):
            return
        if parents:
            self.parent.mkdir(parents=True, exist_ok=True)
        if not (exist_ok and self.exists()):
            with suppress(*[FileExistsError] * exist_ok):
                self._call("mkdir", self.key, create_parents=False)

    def read_bytes(self) -> bytes:
        return bytes(self._call("cat_file", self.key))

    def write_bytes(self, data: bytes) -> None:
        """Stores the file in one piece. An object store shows the old file or the new one."""
        self._call("pipe_file", self.key, data)

    @contextmanager
    def open(self, mode: str = "rb") -> Iterator[BinaryIO]:
        """Yields a binary file that can seek.

        Each read is one request, for just those bytes. A file that is written stays in memory
        until the block ends without an error; `replacing` suits larger ones.
        """
        file: Any = _RangeReader(self) if mode == "rb" else io.BytesIO()
        with file:
            yield file
            if mode != "rb":
                self.write_bytes(file.getvalue())

    def _kind(self) -> str | None:
        try:
            return self._call("info", self.key)["type"]
        except FileNotFoundError:
            return None

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            self.fs.invalidate_cache()  # of listings, which other ranks and jobs make stale
            return getattr(self.fs, method)(*args, **kwargs)
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, f"Not found: {error}", self.text) from error
        except (FileExistsError, MemoryError):
            raise
        except Exception as error:  # each store's client has exceptions of its own
            raise OSError(errno.EIO, f"{type(error).__name__}: {error}", self.text) from error


class _RangeReader(io.RawIOBase):
    def __init__(self, url: Url) -> None:
        self._url, self._position = url, 0
        self._size: int = url._call("info", url.key)["size"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        end = self._size if size is None or size < 0 else min(start + size, self._size)
        data = (
            self._url._call("cat_file", self._url.key, start=start, end=end) if start < end else b""
        )
        self._position += len(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


Location = Path | Url
PathOrUrl = str | os.PathLike[str] | Url


def is_url(text: str) -> bool:
    """Whether the text has the form of a URL. Its file system need not be installed."""
    return _URL.match(text) is not None


def locate(path: PathOrUrl) -> Location:
    """Returns a `Url` for `scheme://...`, and a `Path` for `file://...` and all else.

    It reads nothing. fsspec's own settings, and those of the store's client, say how to connect.
    """
    if isinstance(path, Url):
        return path
    text = str(path) if _URL.match(str(path)) else os.fspath(path)  # msc.Path downloads in fspath
    if not _URL.match(text) and not _URL_THROUGH_PATHLIB.match(text):
        return Path(text)
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    if not _URL.match(text):
        if text.partition(":")[0] not in fsspec.available_protocols():
            return Path(text)
        advice = "pass a URL as a string, since pathlib.Path drops one of its two slashes"
        raise TableError(f"{text!r} is neither a URL nor a likely folder; {advice}")
    try:
        fs, key = fsspec.core.url_to_fs(text)
    except Exception as error:
        raise TableError(f"{text!r} cannot be opened: {error}") from error
    if isinstance(fs, LocalFileSystem):
        return Path(key)
    if re.search(r"[*?[]", key):
        raise TableError(f"{text!r} has one of * ? [, which fsspec reads as a pattern; rename it")
    return Url(text if text.endswith("://") else text.rstrip("/"), fs, key.rstrip("/"))


@contextmanager
def replacing(path: Location, draft: Path | None = None) -> Iterator[Path]:
    """Yields a local name to write a file or a folder under, which becomes `path` after the block.

    The result is on the disk, or in the store, when the block ends. After an error, the draft is
    removed. A folder goes to a `Url` file by file, so a killed process can leave a part of it.

    Args:
        draft: That name, on the file system of a local `path`. By default, `path` plus
            `UNFINISHED`. The draft for a `Url` is among the temporary files.
    """
    if isinstance(path, Url):
        with tempfile.TemporaryDirectory(prefix="dynemb-") as temporary:
            yield Path(temporary, "draft")
            upload(Path(temporary, "draft"), path)
        return
    draft = draft or path.with_name(path.name + UNFINISHED)
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            sync(written)
        os.replace(draft, path)
        sync(path.absolute().parent)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        elif draft.exists():
            draft.unlink()


def upload(source: Path, target: Url) -> None:
    """Copies a local file, or a folder file by file."""
    if not source.is_dir():
        target._call("put_file", str(source), target.key)
        return
    target.mkdir(parents=True, exist_ok=True)
    for child in sorted(source.iterdir()):
        upload(child, target / child.name)


def download(source: Url, target: Path) -> None:
    """Copies one file."""
    source._call("get_file", source.key, str(target))


def stamp_of(path: Location) -> str:
    """Returns a text that changes whenever the file does."""
    if isinstance(path, Url):
        return str(path._call("ukey", path.key))
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def remove_folder(path: Location) -> None:
    """Removes as much of a folder as it can, and raises nothing."""
    if isinstance(path, Path):
        shutil.rmtree(path, ignore_errors=True)
        return
    with suppress(OSError):
        path._call("rm", path.key, recursive=True)


def sync(path: Location) -> None:
    """Puts a file's content, or the names in a folder, on the disk. A store has done so already."""
    if isinstance(path, Url):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
