"""Print or write the best items for users or histories, from a finished run of `dynemb train`."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from megatron_dynemb import files
from megatron_dynemb.cli.extras import require_recipes
from megatron_dynemb.cli.failure import CommandError
from megatron_dynemb.cli.flags import (
    add_list_flags,
    add_reading_flags,
    as_usage_errors,
    given_values,
)
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.run.settings import flag_of, rule_of

if TYPE_CHECKING:
    from megatron_dynemb.recipes import Recommendation, Recommender

Lists = dict[str, list["Recommendation"]]
_USERS_AT_ONCE = 4096
_FROM_THE_COMMAND_LINE = "history"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder or URL that dynemb train wrote")
    whom = parser.add_mutually_exclusive_group(required=True)
    whom.add_argument(
        "--user",
        action="append",
        metavar="ID",
        help="as the log spells it; may be repeated. One with no history gets the popular items",
    )
    whom.add_argument("--all", action="store_true", help="every user of the log; needs --out")
    whom.add_argument(
        "--history", nargs="+", metavar="ITEM", help="what someone has taken, oldest first"
    )
    whom.add_argument("--histories", metavar="FILE", help="a log; each of its users gets a list")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="a .parquet, .csv or .jsonl file or URL, for the columns user, rank, item and score",
    )
    parser.add_argument(
        "--new-items", metavar="FILE", help="items to recommend by their categories, with those"
    )
    add_list_flags(parser)
    add_reading_flags(parser, "how to read --histories", but=("items",))


def run(arguments: argparse.Namespace) -> int:
    changes = given_values(HSTUConfig(), arguments)
    with as_usage_errors():
        HSTUConfig(**changes, data=arguments.histories or "none")
    for option in fields(HSTUConfig):
        if option.name in changes and rule_of(option).reads_files and not arguments.histories:
            raise CommandError(f"{flag_of(option.name)} needs --histories", status=2)
    if arguments.all and arguments.out is None:
        raise CommandError("--all needs --out, such as --out lists.parquet", status=2)
    require_recipes()
    from megatron_dynemb.recipes import Recommender, list_files

    if (out := None if arguments.out is None else files.locate(arguments.out)) is not None:
        with as_usage_errors():
            list_files.writer_for(out)
    recommender = Recommender(arguments.run)
    if arguments.new_items and (left := recommender.add_items(arguments.new_items)):
        problem = (
            f"{len(left):,} new items, such as {left[0]!r}, have no category of a trained item"
        )
        print(f"{problem}, and cannot be recommended.", file=sys.stderr)
    batches = _lists(recommender, arguments, changes)
    if out is None:
        _print_lists({user: best for batch in batches for user, best in batch.items()})
        return 0
    counts = list_files.write_lists(batches, out, with_source=not arguments.all)
    popular = f", {counts['popular']:,} of them the popular list" if counts["popular"] else ""
    print(f"Wrote the lists of {counts.total():,} users to {out}{popular}")
    return 0


def _lists(
    recommender: "Recommender", arguments: argparse.Namespace, changes: dict[str, Any]
) -> Iterator[Lists]:
    reading = dict(changes)
    k, exclude_seen = reading.pop("top_k", None), reading.pop("exclude_seen", None)
    if arguments.history:
        [best] = recommender.recommend_after([arguments.history], k, exclude_seen=exclude_seen)
        yield {_FROM_THE_COMMAND_LINE: best}
    elif arguments.histories:
        yield from recommender.recommend_for_log(
            arguments.histories, k, exclude_seen=exclude_seen, **reading
        )
    else:
        given = (each.strip() for each in arguments.user or ())
        users = recommender.users() if arguments.all else [*dict.fromkeys(given)]
        for start in range(0, len(users), _USERS_AT_ONCE):
            some = users[start : start + _USERS_AT_ONCE]
            lists = recommender.recommend(some, k, exclude_seen=exclude_seen)
            yield dict(zip(some, lists, strict=True))


def _print_lists(lists: Lists) -> None:
    if not any(lists.values()):
        raise CommandError(f"user {next(iter(lists))!r} has seen every item")
    for number, (user, best) in enumerate(lists.items()):
        if len(lists) > 1:
            print("\n" * (number > 0) + f"user {_printable(user)}")
        if best and best[0].source == "popular":
            print("The run knows no event of this history, so these are the popular items.")
        _print_list(best)


def _print_list(best: Sequence["Recommendation"]) -> None:
    rows = [("rank", "score", "item", "name" if any(each.name for each in best) else "")]
    for rank, each in enumerate(best, start=1):
        rows.append((str(rank), f"{each.score:.3f}", _printable(each.item), _printable(each.name)))
    width = max(len(row[2]) for row in rows)
    for place, score, item, name in rows:
        print(f"{place:>4}  {score:>7}  {item:<{width}}  {name}".rstrip())


def _printable(text: str | None) -> str:
    """Replaces line breaks and terminal control codes, which a log's cells may hold, by spaces."""
    return "".join(letter if letter.isprintable() else " " for letter in text or "")
