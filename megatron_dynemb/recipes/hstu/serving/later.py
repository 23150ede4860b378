"""Judges a finished run as production would: its lists, against what each user takes next."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megatron_dynemb.recipes.arrays import Ints, find
from megatron_dynemb.recipes.hstu.data import Data
from megatron_dynemb.recipes.hstu.evaluation.baselines import all_baselines
from megatron_dynemb.recipes.hstu.evaluation.comparison import (
    MODEL,
    MOST_USERS,
    WITHOUT_PRIOR,
    compare,
    some_of,
)
from megatron_dynemb.recipes.hstu.serving.lists import Lister, Request
from megatron_dynemb.recipes.hstu.serving.run import FinishedRun
from megatron_dynemb.recipes.prefixes import Prefixes
from megatron_dynemb.recipes.run.recipe import Evaluation
from megatron_dynemb.recipes.run.settings import RecipeError

Lists = dict[str, list[Ints]]


def evaluate(run: FinishedRun, later: Data, request: Request) -> Evaluation:
    """All events of `later` must follow the run's. A known item is one of the run's events."""
    users, targets = _next_baskets(run, later, new=request.exclude_seen)
    known_items, k = np.sort(run.popularity.ranked), request.k
    is_new = find(known_items, later.catalog.items.keys) < 0
    lister = Lister(run, run.model(), later.catalog.of_items(np.flatnonzero(is_new)))
    lists = _model_lists(lister, users, request) | _baseline_lists(run, users, request)

    def part(who: str, its_targets: Sequence[Ints]) -> list[Evaluation]:
        counts = [len(each) > 0 for each in its_targets]
        if not any(counts):
            return []
        theirs = {name: [*itertools.compress(each, counts)] for name, each in lists.items()}
        kept = [*itertools.compress(its_targets, counts)]
        return [compare(who.format(f"{len(kept):,}"), theirs, kept, k)]

    nothing, is_known = targets[0][:0], [find(known_items, each) >= 0 for each in targets]
    pairs, masked = [*zip(targets, users, strict=True)], [*zip(targets, is_known, strict=True)]
    parts = [
        *part("Known users: {}", [t if user >= 0 else nothing for t, user in pairs]),
        *part("New users, with the popular list: {}", [t if u < 0 else nothing for t, u in pairs]),
        *part("Known items alone, which {} users take", [t[known] for t, known in masked]),
        *part("New items alone, which {} users take", [t[~known] for t, known in masked]),
    ]
    unit = "basket" if run.config.task == "next-basket" else "event"
    sample = ", a sample" * (later.baskets.num_users > MOST_USERS)
    ranking = f"Ranking all {'unseen ' * request.exclude_seen}items for the next {unit}"
    [whole] = part(f"{ranking} of {{}} users{sample}", targets)
    for name, each in lists.items():
        shown = np.unique(np.concatenate(each))
        whole.scores[name][f"coverage@{k}"] = float(np.isin(known_items, shown).mean())
    remark = (
        f"Of {is_new.sum():,} new items, "
        f"{(find(lister.index.keys_N, later.catalog.items.keys[is_new]) >= 0).sum():,} have a "
        "vector from their categories."
    )
    remarks = [*whole.remarks, remark]
    return replace(whole, remarks=remarks, parts=[replace(each, remarks=()) for each in parts])


def _next_baskets(run: FinishedRun, later: Data, *, new: bool) -> tuple[Ints, list[Ints]]:
    """Returns the users' numbers in the run, with -1 for a new one, and what each takes first."""
    theirs = some_of(later.baskets.num_users, MOST_USERS)
    nothing = Prefixes(later.baskets, np.zeros(later.baskets.num_users, np.int64))
    users = find(run.data.baskets.user_keys, later.baskets.user_keys[theirs])
    targets = [nothing.next_basket(user) for user in theirs]
    for at in np.flatnonzero((users >= 0) & new):
        targets[at] = np.setdiff1d(targets[at], run.histories.items_of(users[at]))
    if not any(counts := [len(each) > 0 for each in targets]):
        raise RecipeError("with --exclude-seen nothing is left to predict: no next item is new")
    return users[counts], [*itertools.compress(targets, counts)]


def _model_lists(lister: Lister, users: Ints, request: Request) -> Lists:
    requests = {MODEL: request}
    if lister.run.prior_weight:
        requests[WITHOUT_PRIOR] = replace(request, with_prior=False)
    return {
        name: [each.keys for each in lister.lists(lister.run.histories, users, its)]
        for name, its in requests.items()
    }


def _baseline_lists(run: FinishedRun, users: Ints, request: Request) -> Lists:
    """Each gives a new user the popular items, as the model does."""
    known, k, new = users[users >= 0], request.k, request.exclude_seen
    votes = run.covisitation.votes(run.histories, known, k, new=new)
    baselines = all_baselines(run.histories, run.popularity, votes, known, k, new=new)
    popular, places = run.popularity.ranked[:k], np.cumsum(users >= 0) - 1
    return {
        name: [popular if user < 0 else each[at] for user, at in zip(users, places, strict=True)]
        for name, each in baselines.items()
    }
