"""The entries of tables in plain `state_dict()`s.

Taking one sends nothing, since scripts take it on one rank alone. So it holds that rank's share,
says so, and is refused anywhere else. Loading is collective over the table's ranks.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from megatron_dynemb.comm.group import raise_on_all_ranks
from megatron_dynemb.errors import TableError, table_error
from megatron_dynemb.records import restore, sources
from megatron_dynemb.records.saved_table import SavedOptimizer, SavedTable, check_records
from megatron_dynemb.store import Records
from megatron_dynemb.table.groups import all_groups, label_of
from megatron_dynemb.table.sharded_table import ShardedTable

VERSION = 1
INFO = "info"
_WHERE = "the state dict"

# None stands for every name.
_left_out: ContextVar[frozenset[str | None]] = ContextVar("left_out", default=frozenset())


def without_tables(*names: str) -> AbstractContextManager[None]:
    """Within the block, state dicts are made and loaded as if the model lacked these tables.

    This is how a model that has gained a table loads a state dict from before. It covers
    Megatron's `sharded_state_dict` and its optimizer too.
    """
    for name in names:
        if not isinstance(name, str):
            raise TableError(f"de.without_tables takes the names of tables, not {name!r}")
    return _leaving_out(*names)


def without_any_table() -> AbstractContextManager[None]:
    return _leaving_out(None)


@contextmanager
def _leaving_out(*names: str | None) -> Iterator[None]:
    token = _left_out.set(_left_out.get().union(names))
    try:
        yield
    finally:
        _left_out.reset(token)


def is_left_out(name: str) -> bool:
    return not _left_out.get().isdisjoint((name, None))


def save_table(table: ShardedTable, destination: dict[str, Any], prefix: str) -> None:
    """Adds the table's entries. All are tensors, so whatever stores state dicts can store them."""
    _check_synced(table)
    sections = sources.of_table(table, with_state=False)
    layout = {section: list(source.take(range(0))) for section, source in sections.items()}
    saved = asdict(sources.describe_table(table))
    text = json.dumps({**_header(table), "table": saved, "sections": layout})
    info = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    # A table that several modules share is copied once, like a tied weight.
    for key, value in list(destination.items()):
        if key.endswith(INFO) and getattr(value, "dtype", None) == info.dtype and info.equal(value):
            for entry in (INFO, *(_entry(s, field) for s in layout for field in layout[s])):
                destination[prefix + entry] = destination[key.removesuffix(INFO) + entry]
            return
    destination[prefix + INFO] = info
    for section, source in sections.items():
        for field, values in source.take_all().items():
            destination[prefix + _entry(section, field)] = values


def load_table(table: ShardedTable, state: Mapping[str, Any], prefix: str) -> list[str]:
    """Replaces the table's contents. Returns the entries that it used."""
    used, owned = [prefix + INFO], {}
    label = label_of("load_state_dict", [table])
    with raise_on_all_ranks(label, *all_groups([table])), _malformed(table):
        info = json.loads(bytes(state[prefix + INFO].tolist()))
        _check_header(table, info)
        saved = SavedTable.parse(info["table"])
        restore.check_table(table, saved, _WHERE)
        for section, names in info["sections"].items():
            entries = {name: prefix + _entry(section, name) for name in names}
            records = {name: _on_host(state[entry]) for name, entry in entries.items()}
            check_records(replace(saved, dim=_width(table, info)), section, records)
            owned[section] = [_own(table, info, section, records)]
            used.extend(entries.values())
    with_counters = info["ranks"] > 1 or table.placement.shard_group.rank == 0
    restore.replace_rows(table, saved, owned, with_counters=with_counters)
    return used


def save_state(table: ShardedTable) -> dict[str, Any]:
    """The table's entry in its optimizer's state dict."""
    _check_synced(table)
    entry = {**_header(table), "optimizer": asdict(sources.describe_optimizer(table, {}))}
    if "state" in table.shard.fields:
        entry |= sources.of_shard(table.shard, ["keys", "state"]).take_all()
    return entry


def check_state(table: ShardedTable, entry: Any) -> tuple[int, list[Records]]:
    """The step count, and the state that this rank owns. Collective, and changes nothing."""
    owned: list[Records] = []
    label = label_of("load_state_dict of the optimizer", [table])
    with raise_on_all_ranks(label, *all_groups([table])), _malformed(table):
        restore.check_optimizer(table, entry and SavedOptimizer(**entry["optimizer"]), _WHERE)
        restore.check_no_gradient(table)
        _check_header(table, entry)
        if "state" in table.shard.fields:
            records = {name: _on_host(entry[name]) for name in ("keys", "state")}
            check_state_records(table, records, _width(table, entry))
            owned.append(_own(table, entry, "state", records))
    return entry["optimizer"]["steps"], owned


def check_state_records(table: ShardedTable, records: Records, dim: int) -> None:
    assert table.optimizer.rule is not None
    keys, state = records["keys"], records["state"]
    shape = len(keys), table.optimizer.rule._state(dim)[0]
    if (keys.dtype, keys.ndim, state.dtype, state.shape) != (torch.int64, 1, torch.float32, shape):
        found = f"{state.dtype} of shape {[*state.shape]}, for keys of {keys.dtype}"
        raise table_error(table.name, f"its optimizer state is {found}, not float32 of {[*shape]}")


def check_version(table: ShardedTable, version: int) -> None:
    if version > VERSION:
        advice = f"this megatron-dynemb reads up to version {VERSION}, so upgrade it"
        raise table_error(table.name, f"it was saved in format version {version}; {advice}")


def _entry(section: str, field: str) -> str:
    return field if section == "rows" else f"{section}_{field}"


def _check_synced(table: ShardedTable) -> None:
    if not table.replica.in_sync:
        advice = "call table.sync() on all ranks first, or use de.save, which does"
        raise table_error(table.name, f"its replicas differ until they are averaged; {advice}")


def _header(table: ShardedTable) -> dict[str, Any]:
    placement = table.unchecked_placement
    group = placement.shard_group
    return {
        "version": VERSION,
        "rank": group.rank,
        "ranks": group.size,
        "spread": [*placement.shard_ranks],
    }


def _check_header(table: ShardedTable, header: Mapping[str, Any]) -> None:
    check_version(table, header["version"])
    group, share = table.placement.shard_group, (header["rank"], header["ranks"])
    advice = "de.save and de.load, which keep the whole table for any ranks and sharding"
    if share[1] > 1 and share != (group.rank, group.size):
        raise table_error(
            table.name,
            f"the state dict holds only the share of rank {share[0]} of {share[1]}, and this is "
            f"rank {group.rank} of {group.size}. Give each rank its own state dict, or use "
            f"{advice}",
        )
    if share[1] > 1 and tuple(header["spread"]) != table.placement.shard_ranks:
        raise table_error(
            table.name, f"the state dict holds a share of another sharding; use {advice}"
        )


def _width(table: ShardedTable, header: Mapping[str, Any]) -> int:
    """A share has this rank's columns, and a whole table has all."""
    return table.shard.weights.width if header["ranks"] > 1 else table.dim


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous()


def _own(table: ShardedTable, header: Mapping[str, Any], section: str, records: Records) -> Records:
    """A whole table loads on any number of ranks, each of which keeps its part."""
    if len(records["keys"].unique()) < len(records["keys"]):
        raise table_error(table.name, "a key is in the state dict more than once")
    is_cut = header["ranks"] > 1 and table.placement.shard_ranks.by_columns
    return records if is_cut else restore.own_part(table, section, records)


@contextmanager
def _malformed(table: ShardedTable) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"its entries in the state dict are incomplete or damaged ({error!r})"
        raise table_error(table.name, problem) from None
