"""A local folder of what is made once from a log, for all ranks to map and for a resumed run."""

import contextlib
import fcntl
import hashlib
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_dynemb.files import replacing
from megatron_dynemb.recipes.run.settings import RecipeError

VERSION = 1
"""Is part of every entry's name, so that a release makes anew what it would read otherwise."""


class Cache:
    """Without a path, it is a temporary folder that goes with this object."""

    def __init__(self, path: Path | None = None) -> None:
        if path is None:
            path = Path(tempfile.mkdtemp(prefix="dynemb-"))
            weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        self.path = path
        self._outer: Cache | None = None

    def within(self, entry: Path) -> "Cache":
        """Returns the cache of what is made from an entry. It keeps a temporary folder alive."""
        inner = Cache(entry)
        inner._outer = self
        return inner

    def entry(self, kind: str, inputs: object, write: Callable[[Path], None]) -> Path:
        """Returns the folder that `write` fills. One process writes it while the others wait.

        Args:
            inputs: Its `repr` has all that the folder's content depends on.
        """
        digest = hashlib.sha256(repr((VERSION, inputs)).encode()).hexdigest()[:16]
        entry = self.path / f"{kind}-{digest}"
        try:
            if not entry.exists():
                self.path.mkdir(parents=True, exist_ok=True)
                with self._locked():
                    self._write(entry, write)
        except OSError as error:
            if not entry.exists():
                raise RecipeError(f"cannot write in {str(self.path)!r}: {error.strerror}") from None
        return entry

    def _write(self, entry: Path, write: Callable[[Path], None]) -> None:
        if not entry.exists():
            with replacing(entry, self.path / f".unfinished-{secrets.token_hex(8)}") as draft:
                draft.mkdir()
                write(draft)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            # Where a folder cannot be locked, each process does the work, and the first one wins.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
