"""Scores the lists of the model and of the baselines, and says which is better."""

from collections.abc import Mapping, Sequence

import numpy as np

from megatron_dynemb.recipes.arrays import Ints
from megatron_dynemb.recipes.hstu.evaluation.metrics import measure_each, standard_error
from megatron_dynemb.recipes.run.recipe import Evaluation, verdict

MODEL, WITHOUT_PRIOR = "HSTU", "HSTU without the prior"
MOST_USERS = 100_000


def some_of(count: int, at_most: int) -> Ints:
    """Returns a fixed sample of `range(count)`, in order."""
    return np.sort(np.random.default_rng(0).permutation(count)[:at_most])


def compare(
    measured: str, lists: Mapping[str, Sequence[Ints]], targets: Sequence[Ints], k: int
) -> Evaluation:
    """The model is set against the strongest baseline user by user."""
    by_user, hit = {n: measure_each(each, targets, k) for n, each in lists.items()}, f"hit@{k}"
    own = [name for name in lists if name in (MODEL, WITHOUT_PRIOR)]
    strongest = max((n for n in lists if n not in own), key=lambda n: by_user[n][hit].mean())
    leads = {name: by_user[name][hit] - by_user[strongest][hit] for name in own}
    return Evaluation(
        measured=measured,
        scores={n: {m: float(v.mean()) for m, v in e.items()} for n, e in by_user.items()},
        errors={n: {m: standard_error(v) for m, v in e.items()} for n, e in by_user.items()},
        remarks=[verdict(n, strongest, hit, e.mean(), standard_error(e)) for n, e in leads.items()],
    )
