"""AUC and log loss, and the baseline that a model has to beat."""

import numpy as np
from numpy.typing import NDArray

from megatron_dynemb.recipes.dlrm.purchases import Integers, Labels

Floats = NDArray[np.float64]

_PRIOR_PURCHASES = 0.5


def measure(logits_N: Floats, labels_N: Labels) -> dict[str, float]:
    losses_N = np.logaddexp(0, np.where(labels_N, -logits_N, logits_N))
    return {"AUC": auc(logits_N, labels_N), "log loss": float(losses_N.mean())}


def auc(scores_N: Floats, labels_N: Labels) -> float:
    """Returns the chance that a positive scores above a negative, with half for a tie."""
    negatives, positives = np.sort(scores_N[~labels_N]), scores_N[labels_N]
    below, not_above = negatives.searchsorted(positives), negatives.searchsorted(positives, "right")
    return float((below + not_above).sum() / (2 * len(negatives) * len(positives)))


def product_rate(
    products_N: Integers, labels_N: Labels, weights_N: Floats, asked_M: Integers
) -> Floats:
    """Returns the logit of each asked product's discount rate, shrunk towards the overall rate."""
    products, index = np.unique(np.concatenate([products_N, asked_M]), return_inverse=True)
    known_N, wanted_M = np.split(index, [len(products_N)])
    hits, totals = (
        np.bincount(known_N, w, len(products)) for w in (weights_N * labels_N, weights_N)
    )
    overall = hits.sum() / totals.sum()
    rates_M = ((hits + _PRIOR_PURCHASES * overall) / (totals + _PRIOR_PURCHASES))[wanted_M]
    return np.log(rates_M / (1 - rates_M))
