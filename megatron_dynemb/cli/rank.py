"""Score candidates with a finished run of `dynemb train --objective rank`."""

import argparse

from megatron_dynemb import files
from megatron_dynemb.cli.extras import require_recipes
from megatron_dynemb.cli.flags import as_usage_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder or URL that dynemb train wrote")
    parser.add_argument(
        "--candidates",
        metavar="FILE",
        required=True,
        help="a table with the run's columns but its labels, such as a file of `dynemb recommend`",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        required=True,
        help="a .parquet, .csv or .jsonl file or URL, for the probability of each label",
    )


def run(arguments: argparse.Namespace) -> int:
    require_recipes()
    from megatron_dynemb.recipes import Ranker, list_files
    from megatron_dynemb.recipes.ranking.score_files import write_scores

    with as_usage_errors():
        list_files.writer_for(out := files.locate(arguments.out))
    ranker = Ranker(arguments.run)
    count, lacks = write_scores(ranker.score_file(arguments.candidates), ranker.labels[0], out)
    print(f"Wrote the scores of {count:,} candidates to {out}")
    for columns in lacks:
        print(f"Warning: the candidates lack these columns, which count as empty: {columns}")
    return 0
