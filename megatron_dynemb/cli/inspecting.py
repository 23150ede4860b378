"""Show the tables of a checkpoint or an export, without starting ranks."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from megatron_dynemb.recipes.run.folder import checkpoint_at

_SHOWN_VALUES = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="FOLDER", help="a checkpoint, an export or a delta; may be a URL"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--samples", type=_count, default=3, metavar="N", help="rows of each table (default: 3)"
    )
    parser.add_argument(
        "--verify", action="store_true", help="read all of the tables and check every checksum"
    )


def run(arguments: argparse.Namespace) -> int:
    from megatron_dynemb.checkpoint.stock.reader import open_checkpoint
    from megatron_dynemb.checkpoint.summary import summarize

    summary = summarize(
        open_checkpoint(checkpoint_at(arguments.path)), arguments.samples, verify=arguments.verify
    )
    print(json.dumps(summary) if arguments.json else "\n".join(_lines(summary)))
    return 0


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, got {text!r}")
    return int(text)


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    ranks = f"{summary['ranks']} rank{'s' * (summary['ranks'] != 1)}"
    verified = "; the tables match their checksums" if summary["verified"] else ""
    yield f"{summary['kind']} {summary['path']}, written by {ranks}{verified}"
    for name in ("token", "base"):
        if summary[name]:
            yield f"{name} {summary[name]}"
    for table in summary["tables"]:
        yield f"\ntable {table['name']!r}"
        for label, text in _facts(table, is_delta=summary["kind"] == "delta"):
            yield f"  {label:<11}{text}"


def _facts(table: dict[str, Any], *, is_delta: bool) -> Iterator[tuple[str, str]]:
    from megatron_dynemb.records.saved_table import option_in_words

    shape = f"{table['rows']:,} x {table['dim']} {table['dtype'] or ''}"
    yield "changed" if is_delta else "rows", shape.rstrip()
    if is_delta:
        yield "deleted", f"{table['deleted_keys']:,} keys"
    yield "bytes", f"{table['bytes']:,}"
    if len(shares := table["rows_by_rank"]) > 1:
        spread = f"{min(shares):,} to {max(shares):,} rows on each of {len(shares)} ranks"
        yield "balance", f"{spread}; the fullest has {table['balance']:.3f} times the mean"
    if optimizer := table["optimizer"]:
        yield "optimizer", f"{optimizer['kind']}, after {optimizer['steps']:,} steps"
    for name in ("capacity", "eviction", "admission"):
        if (option := table["options"].get(name)) is not None:
            yield name, option_in_words(option)
    if table["counted_keys"]:
        yield "counting", f"{table['counted_keys']:,} keys that are not admitted yet"
    if table["tokens"]:
        yield "exported", f"last as {table['tokens'][-1]}"
    for sample in table["samples"]:
        values = [f"{float(value):.4g}" for value in sample["row"][:_SHOWN_VALUES]]
        values += ["..."] * (len(sample["row"]) > _SHOWN_VALUES)
        score = "" if sample["score"] is None else f", score {sample['score']}"
        yield "sample", f"key {sample['key']}{score}: [{', '.join(values)}]"
