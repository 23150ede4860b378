"""Copies the files that are at a URL to local ones, since the readers go over them repeatedly."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from megatron_dynemb import files
from megatron_dynemb.files import Location, Url


class Downloads(ExitStack):
    """The copies are among the temporary files, until the context exits."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[Url, Path] = {}
        self._folder: str | None = None

    def local(self, path: Location) -> Path:
        """Returns a local path as it is, and downloads a URL when it is first asked for."""
        if not isinstance(path, Url):
            return path
        if path not in self._copies:
            if self._folder is None:
                self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="dynemb-"))
            copy = Path(self._folder, str(len(self._copies)))
            files.download(path, copy)
            self._copies[path] = copy
        return self._copies[path]
