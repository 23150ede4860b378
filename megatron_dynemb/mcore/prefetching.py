"""Look-ahead for Megatron's schedules, which draw one microbatch at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from megatron_dynemb.nn import Embedding, EmbeddingBag, EmbeddingCollection, Jagged
from megatron_dynemb.nn.model import states_of

Batch = TypeVar("Batch")
Inputs = Mapping[Embedding | EmbeddingBag | EmbeddingCollection, Any]


def prefetching(iterator: Iterable[Batch], get_ids: Callable[[Batch], Inputs]) -> Iterator[Batch]:
    """Yields the same batches, and starts fetching the next one's rows before each is used.

    All ranks of the stage must draw from such an iterator, since prefetching is collective.

    A step is expected to have as many microbatches as the one before. A wrong guess fetches some
    rows twice, and changes no result.

    Args:
        get_ids: For a batch, maps each module to its input, or to a tuple of its arguments.
    """
    batches = ((batch, get_ids(batch)) for batch in iterator)
    current = next(batches, None)
    epoch = fetched_for = None
    drawn = per_step = 0
    while current is not None:
        batch, inputs = current
        now = _epoch(inputs)
        if now is not None and now != epoch:
            epoch, per_step, drawn = now, drawn, 0
        drawn += 1
        if fetched_for != epoch:
            _prefetch(inputs, next_step=False)  # first, or it would wait for the next one's rows
        current = next(batches, None)
        if current is not None:
            _prefetch(current[1], next_step=drawn == per_step)
            fetched_for = None if epoch is None else epoch + (drawn == per_step)
        yield batch


def _epoch(inputs: Inputs) -> int | None:
    """Rises by one with every optimizer step."""
    return states_of(next(iter(inputs)))[0].step.epoch if inputs else None


def _prefetch(inputs: Inputs, *, next_step: bool) -> None:
    for module, given in inputs.items():
        arguments = (
            given if isinstance(given, tuple) and not isinstance(given, Jagged) else (given,)
        )
        module.prefetch(*arguments, next_step=next_step)
