"""Writes a run's TensorBoard log."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from megatron_dynemb.files import Location, Url, upload


class Board:
    """One launch's event file. It hides what earlier launches logged from `first_step` on.

    A store cannot append, so for a URL the file is a temporary one, which each flush uploads.
    """

    def __init__(self, folder: Location, first_step: int) -> None:
        self._folder, self._stack = folder, ExitStack()
        self._local = str(folder)
        if isinstance(folder, Url):
            self._local = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="dynemb-"))
        self._writer = self._stack.enter_context(SummaryWriter(self._local, purge_step=first_step))

    def add(self, tag: str, value: float, step: int) -> None:
        self._writer.add_scalar(tag, value, step)

    def flush(self) -> None:
        self._writer.flush()
        if isinstance(self._folder, Url):
            upload(Path(self._local), self._folder)

    def close(self) -> None:
        self._stack.close()
