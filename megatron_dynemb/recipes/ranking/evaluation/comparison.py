"""Sets a model's predictions beside those of the baselines, label by label."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_dynemb.recipes.disk_arrays import spans
from megatron_dynemb.recipes.ranking.data.examples import Examples
from megatron_dynemb.recipes.ranking.data.schema import Schema
from megatron_dynemb.recipes.ranking.evaluation.baselines import Baselines
from megatron_dynemb.recipes.ranking.evaluation.metrics import Floats, auc_terms, measure
from megatron_dynemb.recipes.run.recipe import Evaluation, verdict

_AT_ONCE = 4096
_FEWEST_DRAWS = 10  # users, or examples, for a standard error that means anything


def with_baselines(
    model: str, logits_NL: Floats, baselines: Baselines, examples: Examples
) -> dict[str, Floats]:
    parts = [baselines.logits(examples[span]) for span in spans(len(examples), _AT_ONCE)]
    return {model: logits_NL} | {n: np.concatenate([each[n] for each in parts]) for n in parts[0]}


def compare(
    what: str,
    logits: dict[str, Floats],
    examples: Examples,
    schema: Schema,
    which: Any = slice(None),
) -> list[Evaluation]:
    """Returns an evaluation for each label, on the examples that `which` selects."""
    users_N = np.unique(examples.users_N[which], return_inverse=True)[1]
    users, evaluations = users_N if "user" in schema.roles else None, []
    for at, label in enumerate(schema.labels):
        labels_N, own = examples.labels_NL[which, at], {n: e[which, at] for n, e in logits.items()}
        scores = {name: measure(each, labels_N, users) for name, each in own.items()}
        counts = f"{len(labels_N):,}, of which {labels_N.mean():.1%} are positive"
        measured = f"{label.name}, for {what}: {counts}"
        evaluation = Evaluation(measured=measured, scores=scores)
        model, *others = scores
        if (
            "AUC" in scores[model]
            and (len(labels_N) if users is None else users.max() + 1) >= _FEWEST_DRAWS
        ):
            terms = {name: auc_terms(each, labels_N, users) for name, each in own.items()}
            best = max(others, key=lambda name: scores[name]["AUC"])
            lead, error = scores[model]["AUC"] - scores[best]["AUC"], terms[model] - terms[best]
            evaluation = replace(
                evaluation,
                errors={name: {"AUC": float(np.linalg.norm(e))} for name, e in terms.items()},
                remarks=[verdict(model, best, "AUC", lead, float(np.linalg.norm(error)))],
            )
        evaluations.append(evaluation)
    return evaluations


def as_one(evaluations: Sequence[Evaluation]) -> Evaluation:
    return replace(evaluations[0], parts=evaluations[1:])


def over_windows(windows: Sequence[dict[str, Any]], schema: Schema) -> list[Evaluation]:
    """Averages each label's scores over the windows that have them, weighed by their examples."""

    def mean(at: int, name: str, metric: str) -> float:
        known = [each for each in windows if metric in each["scores"][at][name]]
        values = [each["scores"][at][name][metric] for each in known]
        return float(np.average(values, weights=[each["examples"] for each in known]))

    evaluations = []
    for at, label in enumerate(schema.labels):
        tables = [each["scores"][at] for each in windows]
        fullest = max((next(iter(table.values())) for table in tables), key=len)
        scores = {
            name: {metric: mean(at, name, metric) for metric in fullest} for name in tables[0]
        }
        measured = (
            f"{label.name}: the mean of {len(windows)} windows, each scored before it was learned"
        )
        evaluations.append(Evaluation(measured=measured, scores=scores))
    return evaluations
