"""Opens a finished run for serving, in one process on the CPU and without Megatron."""

import contextlib
import io
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

import megatron_dynemb as de
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.settings import RecipeError
from megatron_dynemb.recipes.run.table_settings import TableConfig

Config = TypeVar("Config", bound=TableConfig)
Model = TypeVar("Model", bound=nn.Module)
Id = str | int | np.integer


def for_serving(config: Config) -> Config:
    """A server holds all exported rows, however many a later run has."""
    return replace(config, capacity=None, admission=None, device_bytes=None)


def loaded(build: Callable[[], Model], folder: RunFolder) -> Model:
    """Returns the model with the run's rows and weights. It leaves torch's random state alone."""
    with torch.random.fork_rng(devices=[]):
        model = build().eval()
    _load_dense(model, _read_dense(folder, model))
    de.load_export(model, folder.tables)
    return model


@contextlib.contextmanager
def applying_delta(model: nn.Module, folder: RunFolder, lock: "ReadWriteLock") -> Iterator[None]:
    """Gives the model the run's changed rows and its weights. The block still has the lock."""
    if not folder.delta.exists():
        raise RecipeError(
            f"{str(folder)!r} has no delta. Only a run with --init-from has one, and only if it "
            "keeps the type and all of the rows that it starts from. Load the run whole"
        )
    weights = _read_dense(folder, model)
    with lock.writing():
        de.load_export(model, folder.delta)
        _load_dense(model, weights)
        yield


def texts_of(ids: Iterable[Id], what: str) -> list[str]:
    """Spells ids as the reader of logs does."""
    if isinstance(ids, Id):
        raise RecipeError(f"{what} must be a list of ids: for one, pass [{ids!r}]")
    ids = [*ids]
    for each in (each for each in ids if not isinstance(each, Id)):
        raise RecipeError(f"{what}: an id is a string or an integer, not {each!r}")
    return [str(each).strip() for each in ids]


def _read_dense(folder: RunFolder, like: nn.Module) -> dict[str, Tensor]:
    """Returns the dense weights, once it is sure that they fit the model."""
    path = folder.dense
    try:
        weights: Any = torch.load(io.BytesIO(path.read_bytes()), weights_only=True)
        shapes = {name: each.shape for name, each in like.named_parameters()}
        if shapes == {name: each.shape for name, each in weights.items()}:
            return weights
    except (OSError, EOFError, ValueError, RuntimeError, AttributeError, pickle.UnpicklingError):
        pass
    problem = f"{str(path)!r} is damaged, or is not of this model"
    raise RecipeError(f"{problem}: export it again with `{folder.resume}`")


def _load_dense(model: nn.Module, weights: dict[str, Tensor]) -> None:
    with de.without_tables(*{t.name for t in model.modules() if isinstance(t, de.Table)}):
        model.load_state_dict(weights)


class ReadWriteLock:
    """Lets in many readers or one writer. A writer that waits keeps new readers out."""

    def __init__(self) -> None:
        self._turn, self._left, self._readers = threading.Lock(), threading.Condition(), 0

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._turn, self._left:
            self._readers += 1
        try:
            yield
        finally:
            with self._left:
                self._readers -= 1
                self._left.notify()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._turn:
            with self._left:
                self._left.wait_for(lambda: not self._readers)
            yield
