"""The metrics of one label, exact over all of its examples.

Shapes: N examples, U users.
"""

import numpy as np
from numpy.typing import NDArray

from megatron_dynemb.recipes.arrays import Ints

Floats = NDArray[np.float64]
Labels = NDArray[np.bool_]


def measure(logits_N: Floats, labels_N: Labels, users_N: Ints | None) -> dict[str, float]:
    """Leaves out what is undefined, as the AUC is if all labels are alike.

    Args:
        users_N: Numbers them from 0.
    """
    rate, scores = float(labels_N.mean()), {}
    if 0 < rate < 1:
        scores["AUC"] = float(_wins(logits_N, labels_N)[labels_N].mean())
    if users_N is not None and (by_user := _auc_by_user(logits_N, labels_N, users_N)) is not None:
        scores["AUC by user"] = by_user
    scores["log loss"] = loss = float(np.logaddexp(0, np.where(labels_N, -1, 1) * logits_N).mean())
    if 0 < rate < 1:
        scores["norm. entropy"] = float(
            loss / -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate))
        )
        scores["calibration"] = float(probabilities_of(logits_N).mean() / rate)
    return scores


def probabilities_of(logits: NDArray[np.floating]) -> Floats:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def auc_terms(logits_N: Floats, labels_N: Labels, users_N: Ints | None) -> Floats:
    """Returns what each user adds to the AUC's error, as in DeLong et al. 1988.

    The root of their sum of squares is the standard error. A user's examples count as one draw.
    """
    wins_N, positives = _wins(logits_N, labels_N), labels_N.sum()
    terms_N = (wins_N - wins_N[labels_N].mean()) / np.where(
        labels_N, positives, len(wins_N) - positives
    )
    return terms_N if users_N is None else np.bincount(users_N, terms_N).astype(np.float64)


def _wins(logits_N: Floats, labels_N: Labels) -> Floats:
    """The share of each example's pairs with the other class that are right. A tie is half."""
    wins_N = np.empty(len(logits_N))
    for own_N, sign in ((labels_N, 1), (~labels_N, -1)):
        others, own = np.sort(sign * logits_N[~own_N]), sign * logits_N[own_N]
        wins_N[own_N] = (
            (others.searchsorted(own) + others.searchsorted(own, "right")) / 2 / len(others)
        )
    return wins_N


def _auc_by_user(logits_N: Floats, labels_N: Labels, users_N: Ints) -> float | None:
    """The mean AUC of the users who have both labels, weighed by their examples."""
    codes_N = users_N * len(logits_N) + np.unique(logits_N, return_inverse=True)[1]
    negatives, positives, owners = np.sort(codes_N[~labels_N]), codes_N[labels_N], users_N[labels_N]
    below = (negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")) / 2
    below -= negatives.searchsorted(owners * len(logits_N))
    sizes_U = np.bincount(users_N)
    wins_U, positives_U = (np.bincount(owners, each, len(sizes_U)) for each in (below, None))
    pairs_U = positives_U * (sizes_U - positives_U)
    counts = pairs_U > 0
    if not counts.any():
        return None
    return float(np.average(wins_U[counts] / pairs_U[counts], weights=sizes_U[counts]))
