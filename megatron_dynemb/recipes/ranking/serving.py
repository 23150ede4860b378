"""Scores candidates with a finished ranker, in one process on the CPU and without Megatron."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from megatron_dynemb.files import Location, PathOrUrl, locate
from megatron_dynemb.recipes import disk_arrays, log_flags
from megatron_dynemb.recipes.logs import Columns, LogError
from megatron_dynemb.recipes.logs.columns import FEATURE
from megatron_dynemb.recipes.logs.formats.downloads import Downloads
from megatron_dynemb.recipes.logs.formats.files import File, located, log_files, open_file
from megatron_dynemb.recipes.logs.formats.typed_file import MemoryFile
from megatron_dynemb.recipes.ranking.config import DlrmRankConfig, HstuRankConfig, RankConfig
from megatron_dynemb.recipes.ranking.data import reading
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.memory import Memory
from megatron_dynemb.recipes.ranking.evaluation.metrics import Floats, probabilities_of
from megatron_dynemb.recipes.ranking.models import building
from megatron_dynemb.recipes.ranking.models.shared import RankingModel
from megatron_dynemb.recipes.run import exported
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.recipe import Place

_AT_ONCE = 2048


class FinishedRanker:
    """What a finished run knows besides its weights."""

    def __init__(self, folder: RunFolder) -> None:
        run = folder.read_finished({each.model: each for each in (HstuRankConfig, DlrmRankConfig)})
        assert isinstance(run.recipe, RankConfig)
        self.folder, self.config, self._training = folder, run.recipe, run.training
        self.memory = Memory.load(folder.export)

    def model(self) -> RankingModel:
        config = exported.for_serving(self.config)
        return exported.loaded(
            lambda: building.build(config, self.memory, Place(), training=self._training),
            self.folder,
        )


@torch.no_grad()
def logits_of(model: RankingModel, examples: Examples) -> Floats:
    """A user's examples go together, since they share a history."""
    order, logits = np.argsort(examples.users_N, kind="stable"), np.empty(examples.labels_NL.shape)
    for span in disk_arrays.spans(len(examples), _AT_ONCE):
        logits[order[span]] = model(model.microbatch(examples[order[span]])).numpy()
    return logits


class Ranker:
    """Serves a finished run of `dynemb train --objective rank`, from its folder or URL.

    Every method may be called from any thread. Bad input raises `de.TableError`.
    """

    def __init__(self, run: PathOrUrl) -> None:
        self._run = FinishedRanker(RunFolder(locate(run)))
        self._model, self._lock = self._run.model(), exported.ReadWriteLock()

    @property
    def labels(self) -> list[str]:
        return [label.name for label in self._run.memory.schema.labels]

    def score(self, candidates: Mapping[str, Sequence[Any]] | Any) -> dict[str, Floats]:
        """Returns each label's probability for each candidate.

        Args:
            candidates: A dict of columns, or a table of PyArrow or pandas. The columns are
                the run's. A feature that they lack counts as empty. With no times, a candidate
                follows all that the run knows.
        """
        with log_flags.log_errors(), self._lock.reading():
            try:
                table = pa.table(candidates)
            except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
                raise LogError(f"the candidates are no table of columns: {error}") from None
            batches = self._candidates(
                MemoryFile("the candidates", table, *self._requests(is_text=False))
            )
            parts = [probabilities_of(logits_of(self._model, each)) for _, each in batches]
        scores_NL = np.concatenate([np.zeros((0, len(self.labels))), *parts])
        return dict(zip(self.labels, scores_NL.T, strict=True))

    def score_file(self, path: PathOrUrl) -> Iterator[pa.Table]:
        """Does the same for a file or a folder, and yields its rows in batches.

        A table has the columns `user` and `item` if the run has those, and one for each label. Its
        metadata `lacks` names the features that the file does not have.
        """
        with log_flags.log_errors(), Downloads() as downloads:
            for each in log_files(located(path)):
                file = self._open(each, downloads)
                features = self._run.memory.schema.features
                lacks = {"lacks": ", ".join(n for n in features if FEATURE + n not in file.roles)}
                for cells, examples in self._candidates(file):
                    with self._lock.reading():
                        scores_NL = probabilities_of(logits_of(self._model, examples))
                    ids = {role: cells[role] for role in ("user", "item") if role in cells}
                    yield pa.table(
                        ids | dict(zip(self.labels, scores_NL.T, strict=True)), metadata=lacks
                    )

    def apply_delta(self, run: PathOrUrl) -> None:
        """As `Recommender.apply_delta`."""
        finished = FinishedRanker(RunFolder(locate(run)))
        with exported.applying_delta(self._model, finished.folder, self._lock):
            self._model.remember(finished.memory)
            self._run = finished

    def _requests(self, *, is_text: bool) -> list[reading.TableRequest]:
        return reading.for_candidates(self._run.memory.schema, is_text=is_text)

    def _open(self, path: Location, downloads: Downloads) -> File:
        *others, last = self._requests(is_text=True)
        for request in others:
            with contextlib.suppress(LogError):
                return open_file(path, request, downloads)
        return open_file(path, last, downloads)

    def _candidates(self, file: File) -> Iterator[tuple[dict[str, pa.Array], Examples]]:
        config, memory = self._run.config, self._run.memory
        columns = Columns(date_order=config.date_order, time_unit=config.time_unit)
        return reading.Reader(memory.schema, columns).candidates(file, now=memory.last_second + 1)
