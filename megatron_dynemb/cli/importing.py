"""Convert a dump of NVIDIA's DynamicEmb to a checkpoint that de.load reads."""

import argparse
from pathlib import Path

from megatron_dynemb.cli.failure import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="DUMP", help="the dump, or the folder of one module")
    parser.add_argument("target", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--table", action="append", metavar="NAME", help="only this table; may be repeated"
    )
    parser.add_argument(
        "--score-column",
        type=int,
        choices=(0, 1),
        help="which score to keep, where the dump has two for each key",
    )


def run(arguments: argparse.Namespace) -> int:
    if not arguments.target:
        raise CommandError("the name of the folder is empty", status=2)
    from megatron_dynemb.checkpoint.dynamicemb import dump_files
    from megatron_dynemb.checkpoint.dynamicemb.importing import import_dump

    found = dump_files.find_tables(Path(arguments.source))
    names = sorted({*(arguments.table or found)})
    for name in names:
        if name not in found:
            raise CommandError(
                f"the dump has no table {name!r}, only {', '.join(map(repr, sorted(found)))}"
            )
    dumped = [dump_files.open_table(name, found[name]) for name in names]
    for table in import_dump(dumped, Path(arguments.target), arguments.score_column):
        saved = table.saved
        facts = [f"{table.rows:,} rows of dim {saved.dim}"]
        if saved.optimizer is None:
            facts.append("no optimizer state")
        else:
            facts.append(f"state for optimizer=de.{saved.optimizer.rule['kind']}()")
        if eviction := saved.options["eviction"]:
            facts.append(f"scores for eviction=de.{eviction['kind']}()")
        if counters := table.sections["candidates"].rows:
            facts.append(f"{counters:,} admission counters")
        print(f"table {saved.name!r}: {', '.join(facts)}")
    return 0
