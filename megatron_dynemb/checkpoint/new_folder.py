"""Makes a folder appear whole or not at all, for formats that have no manifest to commit."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_dynemb.checkpoint.manifest import sync_folder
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
        staging.mkdir(parents=True)
        yield staging
        for folder, _, _ in os.walk(staging):
            sync_folder(Path(folder))
        staging.rename(target)
        sync_folder(target.parent)
    except OSError as error:
        raise TableError(f"{str(path)!r} cannot be written: {error.strerror or error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
