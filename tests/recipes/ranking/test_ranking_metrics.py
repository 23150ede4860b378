"""The metrics against their definitions, and the baselines against plain loops."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch

from megatron_dynemb.recipes.ranking.evaluation import baselines
from megatron_dynemb.recipes.ranking.evaluation.metrics import auc_terms, measure
from tests.recipes.ranking.impressions import impressions
from tests.recipes.ranking.test_rankers import recipe_of


def plain_auc(logits, labels):
    pairs = itertools.product(logits[labels], logits[~labels])
    return np.mean([(a > b) + (a == b) / 2 for a, b in pairs])


@pytest.mark.parametrize("seed", range(10))
def test_each_metric_is_its_definition(seed):
    rng = np.random.default_rng(seed)
    logits, labels, users = (
        rng.integers(-3, 4, 40) / 2,
        rng.random(40) < 0.3,
        rng.integers(9, size=40),
    )
    mixed = [users == user for user in range(9) if len({*labels[users == user]}) == 2]
    chances, rate = 1 / (1 + np.exp(-logits)), labels.mean()
    loss = -np.log(np.where(labels, chances, 1 - chances)).mean()
    by_user = sum(plain_auc(logits[its], labels[its]) * its.sum() for its in mixed) / np.sum(mixed)
    assert measure(logits, labels, users) == pytest.approx(
        {
            "AUC": plain_auc(logits, labels),
            "AUC by user": by_user,
            "log loss": loss,
            "norm. entropy": loss / -(rate * math.log(rate) + (1 - rate) * math.log(1 - rate)),
            "calibration": chances.sum() / labels.sum(),
        }
    )
    assert [*measure(logits, labels & False, users)] == ["log loss"]


def test_the_standard_error_is_the_spread_over_samples_of_users():
    rng, users, aucs, errors = np.random.default_rng(0), np.arange(2000) // 20, [], []
    for _ in range(200):
        bias, noise = rng.normal(size=(2, 100))[:, users]
        labels = rng.random(2000) < 1 / (1 + np.exp(-bias))
        aucs.append(measure(bias + noise, labels, None)["AUC"])
        errors.append([np.linalg.norm(auc_terms(bias + noise, labels, by)) for by in (users, None)])
    by_user, by_example = np.mean(errors, 0)
    assert by_user == pytest.approx(np.std(aucs), rel=0.15) and by_example < 0.7 * by_user


def test_the_baselines_are_smoothed_rates_and_a_regression_by_adagrad(tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "_BATCH", 10)
    log = impressions(45)
    recipe = recipe_of("dlrm", log, tmp_path)
    examples, ours = recipe._trained, baselines.Baselines(recipe._memory)
    ours.learn(examples[:10])
    ours.learn(examples[10:30])
    ours.export(tmp_path)
    (ours := baselines.Baselines(recipe._memory)).load(tmp_path)
    found = ours.logits(examples)

    shown, clicked = (Counter(r["item"] for r in log[:30] if r["clicked"] >= low) for low in (0, 1))
    overall = (clicked.total() + 0.5) / 31
    rates = torch.tensor([(clicked[r["item"]] + 5 * overall) / (shown[r["item"]] + 5) for r in log])
    np.testing.assert_allclose(found["item's rate"][:, 0], rates.logit(), atol=1e-5)

    inputs = ours._features.of(examples)
    columns = [torch.from_numpy(inputs.numbers_NF), torch.ones(45, 1)]
    for keys, lengths in inputs.bags:
        bags = np.split(keys, np.cumsum(lengths)[:-1])
        shares = [[(bag == key).sum() / max(len(bag), 1) for key in {*keys}] for bag in bags]
        columns.append(torch.tensor(shares, dtype=torch.float32))
    x, labels = torch.cat(columns, 1), torch.from_numpy(examples.labels_NL).float()
    weights = torch.zeros(x.shape[1], 2, requires_grad=True)
    optimizer = torch.optim.Adagrad([weights], 0.5, initial_accumulator_value=1, eps=0)
    for some in torch.arange(30).split(10):
        loss = torch.nn.BCEWithLogitsLoss(reduction="sum")(x[some] @ weights, labels[some])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    np.testing.assert_allclose(found["logistic regression"], (x @ weights).detach(), atol=1e-4)
