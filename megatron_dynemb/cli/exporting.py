"""Convert a checkpoint's tables to safetensors, Parquet or a DynamicEmb dump."""

import argparse
import re
from importlib.util import find_spec

from megatron_dynemb import files
from megatron_dynemb.cli.failure import CommandError
from megatron_dynemb.recipes.run.folder import checkpoint_at

_DTYPES = {
    "safetensors": ("float32", "bfloat16", "float16"),
    "parquet": ("float32", "float16"),
    "dynamicemb": ("float32",),
}
_MODULE = re.compile(r"\w[\w.-]*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="CHECKPOINT",
        help="a checkpoint, a full export or a run's folder; may be a URL",
    )
    parser.add_argument("target", metavar="FOLDER", help="where to write; may be a URL")
    parser.add_argument(
        "--format",
        choices=_DTYPES,
        default="safetensors",
        help="de.load_export reads safetensors, the default",
    )
    parser.add_argument(
        "--dtype",
        choices=_DTYPES["safetensors"],
        help="of the rows (default: as stored for safetensors, else float32)",
    )
    parser.add_argument(
        "--table", action="append", metavar="NAME", help="only this table; may be repeated"
    )
    parser.add_argument(
        "--module",
        metavar="NAME",
        help="required for dynamicemb: the folder of the collection, such as model.sparse.ebc",
    )
    parser.add_argument(
        "--load-ranks",
        type=int,
        metavar="N",
        help="for dynamicemb: the ranks that will load the dump; needed for negative keys "
        "(default: it must load on any number)",
    )
    parser.add_argument(
        "--dist-type",
        choices=("roundrobin", "hash_roundrobin"),
        help="for dynamicemb: that of the tables that will load the dump (default: roundrobin)",
    )


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    import torch

    from megatron_dynemb.checkpoint.dynamicemb.exporting import export_dump
    from megatron_dynemb.checkpoint.dynamicemb.placement import Placement
    from megatron_dynemb.checkpoint.exports import export_format
    from megatron_dynemb.checkpoint.stock.reader import open_checkpoint, stock_folder

    checkpoint, target = (
        open_checkpoint(checkpoint_at(arguments.source)),
        files.locate(arguments.target),
    )
    if (export := export_format.Export.within(checkpoint)) and export.base is not None:
        raise CommandError(f"{arguments.source!r} is a delta, which holds only part of its tables")
    if target.resolve() in (checkpoint.path.resolve(), files.locate(arguments.source).resolve()):
        raise CommandError(f"{arguments.target!r} is the source; name another folder")
    if stock_folder(target) is not None:
        raise CommandError(f"{arguments.target!r} holds a checkpoint; export to another folder")
    tables = [checkpoint.table(name) for name in sorted({*(arguments.table or checkpoint.tables)})]
    if not tables:
        raise CommandError(f"checkpoint {arguments.source!r} has no tables")

    dtype = arguments.dtype and getattr(torch, arguments.dtype)
    if arguments.format == "safetensors":
        export_format.export_checkpoint(tables, checkpoint.ranks, target, dtype)
    elif arguments.format == "parquet":
        from megatron_dynemb.checkpoint.exports.parquet import write_parquet

        write_parquet(tables, target, dtype or torch.float32)
    else:
        dist_type = arguments.dist_type or "roundrobin"
        placement = Placement(dist_type=dist_type, ranks=arguments.load_ranks)
        export_dump(tables, target, arguments.module, placement)
    for table in tables:
        print(f"table {table.saved.name!r}: {table.rows:,} rows")
    return 0


def _check(arguments: argparse.Namespace) -> None:
    kind, module = arguments.format, arguments.module
    if not arguments.target:
        raise CommandError("the name of the folder is empty", status=2)
    if arguments.dtype not in (None, *_DTYPES[kind]):
        allowed = " or ".join(_DTYPES[kind])
        raise CommandError(f"--format {kind} takes --dtype {allowed}", status=2)
    for name in ("module", "load_ranks", "dist_type"):
        if kind != "dynamicemb" and getattr(arguments, name) is not None:
            raise CommandError(f"--{name.replace('_', '-')} is for --format dynamicemb", status=2)
    if arguments.load_ranks is not None and arguments.load_ranks < 1:
        raise CommandError(f"--load-ranks must be 1 or more, not {arguments.load_ranks}", status=2)
    if kind == "dynamicemb" and not _MODULE.fullmatch(module or ""):
        raise CommandError(
            "--format dynamicemb needs --module model.PATH, where PATH is the dotted path of the "
            "embedding collection in the DynamicEmb model",
            status=2,
        )
    if kind == "parquet" and find_spec("pyarrow") is None:
        advice = 'run `pip install ".[parquet]"` in a checkout of megatron-dynemb'
        raise CommandError(f"pyarrow is not installed: {advice}")
