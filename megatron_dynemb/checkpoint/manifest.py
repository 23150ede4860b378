"""The one file that says what a checkpoint holds. Replacing it is what commits a save."""

import json
import re
import secrets
import shutil
import zlib
from pathlib import Path
from typing import Any

from megatron_dynemb import files
from megatron_dynemb.checkpoint.parts import damaged, opened
from megatron_dynemb.errors import TableError

FORMAT = "megatron-dynemb checkpoint"
VERSION = 1
MANIFEST = "checkpoint.json"
DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")


def begin(path: Path) -> Path:
    """Makes a folder for the files of a new save. The last checkpoint stays as it is."""
    data = path / f"data-{secrets.token_hex(8)}"
    try:
        data.mkdir(parents=True)
    except OSError as error:
        raise TableError(f"no checkpoint can be saved in {str(path)!r}: {error}") from error
    return data


def commit(data: Path, content: dict[str, Any]) -> None:
    """Makes `data` the checkpoint, then removes the one before and what killed saves left."""
    body = (json.dumps({"data": data.name, **content}) + "}\n").encode()
    path = data.parent
    try:
        with files.replacing(path / MANIFEST, draft=data / MANIFEST) as draft:
            with opened(draft, "xb") as file:
                file.write(_first_line(body) + body)
            files.sync(data)
            files.sync(path)
        files.sync(path.absolute().parent)
    except OSError as error:
        raise damaged(path / MANIFEST, f"cannot be written: {error}") from error
    for other in path.iterdir():
        if other != data and DATA_FOLDER.fullmatch(other.name):
            shutil.rmtree(other, ignore_errors=True)


def abandon(data: Path) -> None:
    """Removes the files of a save, unless they have become the checkpoint."""
    try:
        if read(data.parent)["data"] == data.name:
            return
    except TableError:
        if (data.parent / MANIFEST).exists():
            return
    shutil.rmtree(data, ignore_errors=True)


def read(path: Path) -> dict[str, Any]:
    """The content that was committed."""
    path = path / MANIFEST
    with opened(path, "rb") as file:
        line, body = file.readline(1024), file.read()
    try:
        head = json.loads(line + b"null}")
        version = head["version"] if head["format"] == FORMAT else None
    except (ValueError, KeyError, RecursionError):
        version = None
    if not isinstance(version, int):
        raise damaged(path, f"is damaged, or is no {FORMAT}")
    if version > VERSION:
        advice = f"this megatron-dynemb reads up to version {VERSION}, so upgrade it"
        raise damaged(path, f"has format version {version}; {advice}")
    if line != _first_line(body):
        raise damaged(path, "is damaged: it does not match its checksum")
    try:
        return json.loads(line + body)["content"]
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is damaged: {error}") from None


def _first_line(body: bytes) -> bytes:
    """It has this form in every version, and the checksum covers every byte after it."""
    head = json.dumps({"format": FORMAT, "version": VERSION, "crc32": zlib.crc32(body)})
    return f'{head[:-1]}, "content":\n'.encode()
