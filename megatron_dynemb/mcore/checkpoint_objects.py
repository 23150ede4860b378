"""A table as `ShardedObject`s, for stock `dist_checkpointing`.

Megatron cannot reshard objects, so a table is always cut into the same number of hash ranges. The
rank that owns the start of a range saves and loads it, and swaps the few other rows with their
owners.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import torch
from megatron.core.dist_checkpointing.mapping import ShardedObject

from megatron_dynemb import kernels
from megatron_dynemb.checkpoint.parts import bytes_of
from megatron_dynemb.errors import table_error
from megatron_dynemb.nn.state_dicts import VERSION, check_version
from megatron_dynemb.parallel import access, contents
from megatron_dynemb.parallel.groups import describe
from megatron_dynemb.parallel.saved_table import Records
from megatron_dynemb.parallel.sharded_table import ShardedTable

CHUNKS = 128  # part of the format

Chunk = dict[str, Records]
"""The records of each section within one hash range."""


def to_objects(
    table: ShardedTable, kind: str, info: Any, sources: Mapping[str, contents.Source]
) -> dict[str, ShardedObject]:
    """Copies of this rank's ranges, and the JSON-able `info`. Collective over the shard group."""
    channel, replica = table.placement.channel, table.placement.copy
    chunks: dict[int, Chunk] = {index: {} for index in _held(table)}
    for section, source in sources.items():
        ranges = kernels.shard.owners(source.keys(), CHUNKS)
        holders = ranges * channel.size // CHUNKS
        away = (holders != channel.rank).nonzero()[:, 0]
        what = describe("sharded_state_dict", [table])
        leaving = source.take(away)
        route = access.Route(table, what, leaving["keys"], holders[away])
        guests = {name: route.to_owners(leaving[name]) for name in sorted(leaving)}
        guest_ranges = kernels.shard.owners(guests["keys"], CHUNKS)
        rows = ranges.argsort(stable=True).split(ranges.bincount(minlength=CHUNKS).tolist())
        for index, chunk in chunks.items():
            batches = [source.take(rows[index]), contents.select(guests, guest_ranges == index)]
            chunk[section] = contents.concatenate(batches)

    # Megatron cuts its keys at slashes.
    key = f"dynemb.{quote(table.name, safe='')}.{kind}"
    text = json.dumps(info)
    head: dict[str, Any] = {"version": VERSION, "json": text, "crc32": zlib.crc32(text.encode())}
    everyone = replica * channel.size + channel.rank
    objects = {"info": ShardedObject(f"{key}.info", head, (1,), (0,), everyone)}
    for index, chunk in chunks.items():
        data = {"sections": chunk, "crc32": _checksum(chunk, index, head["crc32"])}
        objects[str(index)] = ShardedObject(key, data, (CHUNKS,), (index,), replica)
    return objects


def verified(table: ShardedTable, loaded: Mapping[str, Any] | None) -> tuple[Any, list[Chunk]]:
    """The info and this rank's chunks, from what `dist_checkpointing.load` made of the objects."""
    if not loaded or not loaded.get("info"):
        raise missing(table.name)
    head = loaded["info"]
    if isinstance(head, ShardedObject):
        raise table_error(table.name, "pass what dist_checkpointing.load returns, not its argument")
    check_version(table, head["version"])
    if zlib.crc32(head["json"].encode()) != head["crc32"]:
        raise table_error(table.name, "its description in the checkpoint is damaged")
    chunks = []
    for index in _held(table):
        data = loaded.get(str(index))
        if not data or _checksum(data["sections"], index, head["crc32"]) != data["crc32"]:
            problem = "does not match its checksum" if data else "is missing"
            raise table_error(table.name, f"chunk {index} of it in the checkpoint {problem}")
        chunks.append(data["sections"])
    return json.loads(head["json"]), chunks


def missing(name: str) -> Exception:
    advice = f"If it is new, make and load the state dict within `with de.without_tables({name!r})`"
    return table_error(name, f"it is not in the checkpoint. {advice}")


def to_owners(
    table: ShardedTable, chunks: list[Chunk], section: str, empty: Records
) -> list[Records]:
    """The batches of a section that this rank owns. Collective over the shard group."""
    spread, rank = table.placement.spread, table.placement.channel.rank
    own, away = [], [empty]
    for records in (chunk[section] for chunk in chunks):
        mine = (spread.owners(records["keys"]) == rank) & (not spread.by_columns)
        own.append(contents.select(records, mine))
        away.append(contents.select(records, ~mine))
    arrived = access.to_holders(
        table, describe("load", [table]), section, contents.concatenate(away)
    )
    return [records for records in (*own, arrived) if len(records["keys"])]


def layout_of(sources: Mapping[str, contents.Source]) -> dict[str, Any]:
    """The planes of each section, for ranks that hold no chunk to see them in."""
    samples = {section: source.take(range(0)) for section, source in sources.items()}
    return {
        section: {n: [str(p.dtype).removeprefix("torch."), [*p.shape]] for n, p in sample.items()}
        for section, sample in samples.items()
    }


def no_records(planes: Mapping[str, Any]) -> Records:
    return {
        name: torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        for name, (dtype, shape) in planes.items()
    }


def _held(table: ShardedTable) -> list[int]:
    channel = table.placement.channel
    return [index for index in range(CHUNKS) if index * channel.size // CHUNKS == channel.rank]


def _checksum(chunk: Chunk, index: int, of_info: int) -> int:
    """It starts from the info's, which ties the chunk to its place and its save."""
    checksum = zlib.crc32(str(index).encode(), of_info)
    for section in sorted(chunk):
        for name, plane in sorted(chunk[section].items()):
            label = f"{section} {name} {plane.dtype} {[*plane.shape]}"
            checksum = zlib.crc32(bytes_of(plane), zlib.crc32(label.encode(), checksum))
    return checksum
