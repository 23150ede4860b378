"""What `prefetch` returns: a lookup that has been checked and has asked for its rows."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from megatron_dynemb.config import CustomScore
from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.nn.table import Table
from megatron_dynemb.train.lookup import Lookup
from megatron_dynemb.train.query import Query, input_error


class PrefetchHandle:
    """Pass it to the module that made it, in place of the input. That lookup sends nothing.

    It gives what the input would. Where the prefetch could not fetch every row, or a step, a write
    or a change of mode has come between, it makes an ordinary, collective lookup of the input.
    """

    def __init__(
        self,
        module: nn.Module,
        tables: list[Table],
        arguments: Any,
        make_queries: Callable[[], list[Query]],
        queries: list[Query],
        lookups: list[Lookup],
    ) -> None:
        self._module, self._tables, self._make_queries = module, tables, make_queries
        self._versions = [(tensor, tensor._version) for tensor in _tensors_in(arguments)]
        self._queries, self._modes = queries, _modes_of(tables)
        whole = sum(len(lookup.queries) for lookup in lookups) == len(queries)
        self._lookups = lookups if whole else []

    def _check_call(self, module: nn.Module, *, with_other_arguments: bool) -> None:
        if module is not self._module:
            raise self._error("a prefetch's handle works only in the module that made it")
        if with_other_arguments:
            raise self._error("a prefetch's handle takes no other argument; prefetch with them")

    def _check_input(self) -> None:
        if any(tensor._version != version for tensor, version in self._versions):
            raise self._error("the input of a prefetch was changed in place before its lookup")
        for query in filter(_lacks_scores, self._queries):
            problem = "CustomScore needs scores=, one for each id, in the prefetch of a handle"
            raise input_error(query.table, query.feature, problem)

    def _error(self, problem: str) -> TableError:
        return table_error(self._tables[0].name, problem)

    def _is_ready(self) -> bool:
        """All ranks find the same, since they make the same calls."""
        if not self._lookups or self._modes != _modes_of(self._tables):
            return False
        return all(lookup.has_rows for lookup in self._lookups)


def _modes_of(tables: list[Table]) -> list[tuple[bool, bool, object]]:
    return [(table.training, table._sharded.frozen, table._output_dtype) for table in tables]


def _lacks_scores(query: Query) -> bool:
    """A prefetch whose handle is not used may leave them out."""
    needed = query.trains and query.counted and isinstance(query.table.spec.eviction, CustomScore)
    return needed and query.scores is None


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """Those that count their changes in place, which tensors of inference mode do not."""
    if isinstance(value, Tensor):
        if not value.is_inference():
            yield value
    elif hasattr(value, "weights_or_none"):  # TorchRec's
        yield from _tensors_in((value.values(), value.offsets(), value.weights_or_none()))
    elif isinstance(value, Mapping | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
