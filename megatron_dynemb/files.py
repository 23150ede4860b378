"""Makes a file or a folder appear whole or not at all. It does not import torch."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNFINISHED = ".unfinished"


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yields a name to write a file or a folder under, which becomes `path` after the block.

    The result is on the disk when the block ends. After an error, the draft is removed.

    Args:
        draft: That name, on the file system of `path`. By default, `path` plus `UNFINISHED`.
    """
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


def sync(path: Path) -> None:
    """Puts a file's content, or the names in a folder, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
