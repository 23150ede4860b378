"""Goes through the groups of ranks that some tables are on, in an order that all ranks share."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Literal, get_args

from megatron_dynemb.errors import TableError
from megatron_dynemb.parallel.channel import Channel, in_words
from megatron_dynemb.parallel.sharded_table import ShardedTable

ChannelKind = Literal["channel", "replicas", "peers"]


def by_channel(
    tables: Iterable[ShardedTable], kind: ChannelKind = "channel"
) -> list[tuple[Channel, list[ShardedTable]]]:
    """Tables grouped by one of their placement's channels."""
    groups: dict[Channel, list[ShardedTable]] = {}
    for table in sorted(tables, key=attrgetter("name")):
        groups.setdefault(getattr(table.placement, kind), []).append(table)
    return sorted(groups.items(), key=lambda group: group[0].order)


def shared_channels(tables: Iterable[ShardedTable], kind: ChannelKind = "channel") -> list[Channel]:
    """Those of `by_channel` that have other ranks."""
    channels = set(map(attrgetter(f"placement.{kind}"), tables))
    return sorted((channel for channel in channels if channel.size > 1), key=attrgetter("order"))


def on_all_ranks(
    what: str, tables: Sequence[ShardedTable], action: Callable[[ShardedTable], None]
) -> None:
    """Runs a local action for each table. If one fails, all ranks that hold the tables raise."""
    failure: Exception | None = None
    try:
        for table in tables:
            action(table)
    except Exception as error:
        failure = error
    # Shard groups first, so that each rank can pass what it has learnt on to its replicas.
    for kind in get_args(ChannelKind):
        for channel in shared_channels(tables, kind):
            try:
                channel.agree(what, error=None if failure is None else in_words(what, failure))
            except TableError as shared:
                shared.__cause__, failure = failure, shared
    if failure is not None:
        raise failure


def describe(operation: str, tables: Iterable[ShardedTable]) -> str:
    """An operation in words. Ranks compare these to see that they agree."""
    return f"{operation} of table " + ", ".join(repr(table.name) for table in tables)
