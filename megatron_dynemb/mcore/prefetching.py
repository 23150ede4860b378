"""Look-ahead for Megatron's schedules, which draw one microbatch at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar, overload

from megatron_dynemb.nn import Jagged, PrefetchHandle
from megatron_dynemb.nn.model import states_of

Batch = TypeVar("Batch")
Inputs = Mapping[Any, Any]
Handles = dict[Any, PrefetchHandle]


@overload
def prefetching(
    iterator: Iterable[Batch], get_ids: Callable[[Batch], Inputs], *, handles: Literal[False] = ...
) -> Iterator[Batch]: ...
@overload
def prefetching(
    iterator: Iterable[Batch], get_ids: Callable[[Batch], Inputs], *, handles: Literal[True]
) -> Iterator[tuple[Batch, Handles]]: ...
def prefetching(
    iterator: Iterable[Batch], get_ids: Callable[[Batch], Inputs], *, handles: bool = False
) -> Iterator[Any]:
    """Yields the same batches, and starts fetching the next one's rows before each is used.

    All ranks of the stage must draw from such an iterator, since prefetching is collective.

    A step is expected to have as many microbatches as the one before. A wrong guess fetches some
    rows twice, and changes no result.

    Args:
        get_ids: For a batch, maps each module to its input, or to a tuple of its arguments. A
            module of your own may stand there too, if it has such a `prefetch` method.
        handles: Yields pairs of a batch and a dict with each module's handle. A lookup of a handle
            sends nothing, where one of the ids still shakes hands.
    """
    batches = ((batch, get_ids(batch)) for batch in iterator)
    current = next(batches, None)
    epoch = fetched_for = None
    drawn = per_step = 0
    upcoming: Handles = {}
    while current is not None:
        batch, inputs = current
        now, its_handles = _epoch(inputs), upcoming
        if now is not None and now != epoch:
            epoch, per_step, drawn = now, drawn, 0
        drawn += 1
        if fetched_for != epoch:  # before the next one's, or it would wait for those rows too
            its_handles = _prefetch(inputs, next_step=False)
        current = next(batches, None)
        if current is not None:
            upcoming = _prefetch(current[1], next_step=drawn == per_step)
            fetched_for = None if epoch is None else epoch + (drawn == per_step)
        yield (batch, its_handles) if handles else batch


def _epoch(inputs: Inputs) -> int | None:
    """Returns a number that rises by one with every optimizer step."""
    return states_of(next(iter(inputs)))[0].step.epoch if inputs else None


def _prefetch(inputs: Inputs, *, next_step: bool) -> Handles:
    handles = {}
    for module, given in inputs.items():
        several = isinstance(given, tuple) and not isinstance(given, Jagged)
        handles[module] = module.prefetch(*given if several else [given], next_step=next_step)
    return handles
