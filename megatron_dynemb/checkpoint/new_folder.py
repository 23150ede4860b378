"""The target folder of a format that has no manifest to commit. It must be new or empty."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_dynemb import files
from megatron_dynemb.errors import TableError


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `path` at the end of the block."""
    target = Path(os.path.realpath(path))
    staging = target.parent / f".unfinished-{secrets.token_hex(8)}"
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise TableError(f"{str(path)!r} exists already; name a new or empty folder")
        if os.path.ismount(target) or target == Path.cwd():
            problem = "is a mount point or the working folder, which cannot be replaced"
            raise TableError(f"{str(path)!r} {problem}; name a new folder within it")
        with files.replacing(target, staging):
            staging.mkdir(parents=True)
            yield staging
    except OSError as error:
        raise TableError(f"{str(path)!r} cannot be written: {error.strerror or error}") from error
