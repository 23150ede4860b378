"""Writes scored candidates in their own order, with each one's rank among those of its user."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from megatron_dynemb.files import Location
from megatron_dynemb.recipes import list_files
from megatron_dynemb.recipes.logs.errors import excerpt
from megatron_dynemb.recipes.run.settings import RecipeError


def write_scores(batches: Iterator[pa.Table], by: str, path: Location) -> tuple[int, list[str]]:
    """Returns the number of rows, and the columns that the candidates' files lacked."""
    sizes, lacks = [], dict[str, None]()

    def noted() -> Iterator[pa.Table]:
        for batch in batches:
            sizes.append(len(batch))
            lacks[batch.schema.metadata[b"lacks"].decode()] = None
            yield batch.replace_schema_metadata()

    tables = _ranked(noted(), by)
    if (first := next(tables, None)) is None:
        raise RecipeError("found no candidates")
    list_files.write_tables(itertools.chain([first], tables), first.schema, path)
    return sum(sizes), [*filter(None, lacks)]


def _ranked(batches: Iterable[pa.Table], by: str) -> Iterator[pa.Table]:
    """A user's candidates are consecutive rows. The last user's wait for the next batch."""
    waiting: list[pa.Table] = []
    ranked: set[str] = set()
    for batch in batches:
        if "user" not in batch.column_names:
            yield batch
            continue
        rows = pa.concat_tables([*waiting, batch])
        whole = int(_groups(rows).argmax())
        waiting = [rows[whole:]]
        if whole:
            yield _with_ranks(rows[:whole], by, ranked)
    yield from (_with_ranks(rows, by, ranked) for rows in waiting)


def _groups(rows: pa.Table) -> np.ndarray:
    return np.cumsum(np.r_[0, pc.not_equal(rows["user"][1:], rows["user"][:-1]).to_numpy()])


def _with_ranks(rows: pa.Table, by: str, ranked: set[str]) -> pa.Table:
    groups = _groups(rows)
    for user in rows["user"].filter(np.diff(groups, prepend=-1) > 0).to_pylist():
        if user in ranked:
            raise RecipeError(
                f"the candidates of user {excerpt(user)} are apart: sort them by user"
            )
        ranked.add(user)
    ranks = np.lexsort((-rows[by].to_numpy(), groups)).argsort() - groups.searchsorted(groups) + 1
    return rows.add_column(1, "rank", pa.array(ranks, pa.int32()))
