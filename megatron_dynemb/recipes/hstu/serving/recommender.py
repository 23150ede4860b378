"""The public face of serving: it takes and gives the log's own ids, from any number of threads."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

import megatron_dynemb as de
from megatron_dynemb.files import PathOrUrl, locate
from megatron_dynemb.recipes.arrays import Ints, find, owners_of
from megatron_dynemb.recipes.disk_arrays import spans
from megatron_dynemb.recipes.hstu.preparing import read_histories
from megatron_dynemb.recipes.hstu.serving.index import ItemIndex
from megatron_dynemb.recipes.hstu.serving.lists import Lister, Ranked, Request, filled
from megatron_dynemb.recipes.hstu.serving.run import FinishedRun
from megatron_dynemb.recipes.log_flags import log_errors
from megatron_dynemb.recipes.logs import Columns
from megatron_dynemb.recipes.logs.attributes import catalog_of, read_items
from megatron_dynemb.recipes.logs.dates import SECOND
from megatron_dynemb.recipes.logs.errors import excerpt
from megatron_dynemb.recipes.prefixes import Prefixes
from megatron_dynemb.recipes.run import exported
from megatron_dynemb.recipes.run.exported import Id, texts_of
from megatron_dynemb.recipes.run.folder import RunFolder
from megatron_dynemb.recipes.run.settings import RecipeError

History = Sequence[Id | Sequence[Id]]
_ANONYMOUS = int(de.hash_keys([""]))  # No log has an empty id.
_AT_ONCE = 1024


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    item: str
    name: str | None
    score: float
    source: str
    """"model", or "popular" in the list of someone who has no history."""


class Recommender:
    """Serves a finished run of `dynemb train`, from its folder or URL.

    Ids are the log's, as text or as integers. Every method may be called from any thread. Bad input
    raises `de.TableError`.
    """

    def __init__(self, run: PathOrUrl) -> None:
        finished = FinishedRun(RunFolder(locate(run)))
        self._lister, self._lock = Lister(finished, finished.model()), exported.ReadWriteLock()

    def users(self) -> list[str]:
        """Returns all who have a history."""
        lister = self._lister
        return lister.catalog.user_ids(lister.run.data.baskets.user_keys)

    def recommend(
        self,
        users: Iterable[Id],
        k: int | None = None,
        *,
        exclude_seen: bool | None = None,
        allowed: Iterable[Id] | None = None,
        banned: Iterable[Id] = (),
    ) -> list[list[Recommendation]]:
        """Returns each user's best `k` items. An unknown user gets the popular ones.

        Args:
            k, exclude_seen: Unset, they are the run's.
            allowed: The only items that a list may have. Unknown ids in it are ignored.
            banned: Items that no list may have.
        """
        with self._lock.reading():
            request, lister = self._request(k, exclude_seen, allowed, banned), self._lister
            return self._named(lister.lists(lister.run.histories, self._numbers(users), request))

    def recommend_after(
        self,
        histories: Iterable[History],
        k: int | None = None,
        *,
        seconds: Iterable[Sequence[float]] | None = None,
        exclude_seen: bool | None = None,
        allowed: Iterable[Id] | None = None,
        banned: Iterable[Id] = (),
    ) -> list[list[Recommendation]]:
        """Does the same for histories of no known user.

        Args:
            histories: Each has its steps, oldest first. A step is an item, or a list of items that
                were taken together. Unknown items are left out.
            seconds: The time of each step. Unset, the steps are the log's median gap apart.
        """
        with self._lock.reading():
            request = self._request(k, exclude_seen, allowed, banned)
            return self._named(self._lister.lists(*self._outside(histories, seconds), request))

    def recommend_for_log(
        self,
        path: PathOrUrl,
        k: int | None = None,
        *,
        exclude_seen: bool | None = None,
        allowed: Iterable[Id] | None = None,
        banned: Iterable[Id] = (),
        **reading: str | bool,
    ) -> Iterator[dict[str, list[Recommendation]]]:
        """Does the same for each user of a log, from that log's events alone. Yields batches.

        Args:
            reading: Flags for reading it, where the run's do not fit, such as `user_column`.
        """
        request, lister = self._request(k, exclude_seen, allowed, banned), self._lister
        log = read_histories(lister.run.config, str(path), reading)
        baskets = lister.histories_of(
            users=log.users,
            baskets=log.micros if log.baskets is None else log.baskets,
            seconds=log.micros // SECOND * (1 if "time" in log.columns else lister.run.usual_gap),
            items=log.items,
            actions=log.actions,
        )
        histories, users = Prefixes.whole(baskets), log.catalog.users
        for some in spans(len(users.keys), _AT_ONCE):
            with self._lock.reading():
                numbers = find(baskets.user_keys, users.keys[some])
                lists = self._named(self._lister.lists(histories, numbers, request))
            yield dict(zip(users.ids[some].to_pylist(), lists, strict=True))

    def similar(
        self,
        items: Iterable[Id],
        k: int | None = None,
        *,
        allowed: Iterable[Id] | None = None,
        banned: Iterable[Id] = (),
    ) -> list[list[Recommendation]]:
        """Returns for each item the `k` others whose vectors have the highest cosine with its."""
        with self._lock.reading():
            index = self._lister.index_for(request := self._request(k, False, allowed, banned))
            index, lists = ItemIndex(index.keys_N, F.normalize(index.vectors_ND)), []
            keys, vectors = self._vectors(texts_of(items, "items"))
            for some in spans(len(keys), _AT_ONCE):
                own = de.Jagged(torch.from_numpy(keys[some]), torch.arange(len(keys[some]) + 1))
                lists += filled(*index.search(F.normalize(vectors[some]), request.k, own))
            return self._named(lists)

    def item_vectors(
        self, items: Iterable[Id] | None = None
    ) -> tuple[list[str], NDArray[np.float32]]:
        """Returns the ids and the vectors of these items, or of all that have one.

        An item that has no row gets a vector from its categories.
        """
        with self._lock.reading():
            index = self._lister.index
            if items is None:
                return self._lister.catalog.item_ids(index.keys_N), index.vectors_ND.numpy().copy()
            return (ids := texts_of(items, "items")), self._vectors(ids)[1].numpy()

    def user_vectors(self, users: Iterable[Id]) -> NDArray[np.float32]:
        """Returns the users' queries, whose product with an item's vector is its score.

        That leaves out what the repeat head and the prior add.
        """
        with self._lock.reading():
            numbers = self._numbers(ids := texts_of(users, "users"))
            if (numbers < 0).any():
                raise RecipeError(f"user {excerpt(ids[numbers.argmin()])} has no history")
            return self._lister.queries(self._lister.run.histories, numbers).numpy()

    def add_items(self, items: Mapping[Id, Iterable[str]] | PathOrUrl) -> list[str]:
        """Lets new items be recommended, by their categories, until an update has trained them.

        Returns those that get no vector, because no trained item has any of their categories.

        Args:
            items: The categories of each, or a file of items.
        """
        with log_errors():
            if isinstance(items, Mapping):
                categories = [texts_of(each, "categories") for each in items.values()]
                catalog = catalog_of(texts_of(items, "items"), categories)
            else:
                config = self._lister.run.config
                columns = Columns(item=config.item_column, category=config.category_column)
                catalog = read_items(items, columns)
            with self._lock.writing():
                self._lister = lister = self._lister.with_items(catalog)
        return catalog.items.ids.filter(
            find(lister.index.keys_N, catalog.items.keys) < 0
        ).to_pylist()

    def apply_delta(self, run: PathOrUrl) -> None:
        """Becomes a run that went on from this one by `--init-from`, reading only changed rows.

        A call in another thread sees all of the old run or all of the new. If the files are
        refused, the old one still serves.
        """
        finished = FinishedRun(RunFolder(locate(run)))
        with exported.applying_delta(self._lister.model, finished.folder, self._lock):
            self._lister = Lister(finished, self._lister.model, self._lister.added)

    def _request(
        self,
        k: int | None,
        exclude_seen: bool | None,
        allowed: Iterable[Id] | None,
        banned: Iterable[Id],
    ) -> Request:
        if k is not None and not (isinstance(k, int | np.integer) and k > 0):
            raise RecipeError(f"k must be a whole number from 1, not {k!r}")
        config = self._lister.run.config
        return Request(
            k=int(k or config.top_k),
            exclude_seen=config.exclude_seen if exclude_seen is None else exclude_seen,
            allowed=None if allowed is None else de.hash_keys(texts_of(allowed, "allowed")).numpy(),
            banned=de.hash_keys(texts_of(banned, "banned")).numpy(),
        )

    def _numbers(self, users: Iterable[Id]) -> Ints:
        data = self._lister.run.data
        rows = data.catalog.users.rows_of_ids(texts_of(users, "users"))
        return np.where(rows < 0, -1, find(data.baskets.user_keys, data.catalog.users.keys[rows]))

    def _outside(
        self, histories: Iterable[History], seconds: Iterable[Sequence[float]] | None
    ) -> tuple[Prefixes, Ints]:
        """Returns the histories that have a known item, and the number there of each, or -1."""
        histories = [*histories]
        if any(isinstance(each, Id) for each in histories):
            raise RecipeError("expected a list of histories, each a list: for one, pass [history]")
        steps = [
            texts_of([step] if isinstance(step, Id) else step, "a step")
            for history in histories
            for step in history
        ]
        lengths = np.array([len(each) for each in histories], np.int64)
        times = np.arange(len(steps)) * self._lister.run.usual_gap
        if seconds is not None:
            seconds = [*seconds]
            if [len(each) for each in seconds] != lengths.tolist():
                raise RecipeError("seconds must have one time for each step of each history")
            times = np.array([int(time) for each in seconds for time in each], np.int64)
        numbers = owners_of(np.array([len(each) for each in steps], np.int64))
        baskets = self._lister.histories_of(
            users=owners_of(lengths)[numbers],
            baskets=numbers,
            seconds=times[numbers],
            items=de.hash_keys(itertools.chain.from_iterable(steps)).numpy(),
        )
        anonymous = replace(baskets, user_keys=np.full(baskets.num_users, _ANONYMOUS))
        return Prefixes.whole(anonymous), find(baskets.user_keys, np.arange(len(histories)))

    def _vectors(self, ids: list[str]) -> tuple[Ints, torch.Tensor]:
        lister, keys = self._lister, de.hash_keys(ids).numpy()
        is_known = lister.catalog.items.rows_of_ids(ids) >= 0
        index = lister.index_with(keys)
        for at in np.flatnonzero(~is_known | (find(index.keys_N, keys) < 0)):
            problem = "has no row, and no category that a trained item has"
            raise RecipeError(f"item {excerpt(ids[at])} {problem}: give it some with add_items")
        return keys, index.vectors_ND[index.keys_N.searchsorted(keys)]

    def _named(self, lists: Iterable[Ranked]) -> list[list[Recommendation]]:
        lists, catalog = [*lists], self._lister.catalog
        keys = np.concatenate([np.zeros(0, np.int64), *(each.keys for each in lists)])
        named = zip(catalog.item_ids(keys), catalog.item_names(keys), strict=True)
        return [
            [
                Recommendation(item=item, name=name, score=score, source=each.source)
                for score, (item, name) in zip(each.scores.tolist(), named, strict=False)
            ]
            for each in lists
        ]
