"""The two models against the plain reference, and what must not reach a prediction."""

import random

import numpy as np
import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.recipes.ranking.config import DlrmRankConfig, HstuRankConfig
from megatron_dynemb.recipes.ranking.models import dlrm, hstu
from megatron_dynemb.recipes.ranking.recipe import Ranking
from megatron_dynemb.recipes.ranking.serving import logits_of
from megatron_dynemb.recipes.run.recipe import Place, to_device
from megatron_dynemb.recipes.run.settings import TrainConfig
from tests.devices import CPU
from tests.recipes.ranking.impressions import LABELS, Reference, impressions, items_file, written

LOG = impressions(60)
KINDS = {
    "hstu": (HstuRankConfig, {}),
    "dlrm": (DlrmRankConfig, {}),
    "dcn": (DlrmRankConfig, {"cross_layers": 2, "cross_rank": 3}),
}


def recipe_of(kind, log, folder, *, size=20, **changes):
    cls, own = KINDS[kind]
    paths = {
        "data": str(written(log, folder / "log.csv")),
        "items": str(items_file(folder / "i.csv")),
    }
    config = cls(
        **paths, **own, **{"dim": 4, "max_length": 6, "user_dropout": 0.0, "dropout": 0.0} | changes
    )
    return Ranking(config, TrainConfig(epochs=1.0, batch_size=size, holdout="none"))


def randomized(recipe):
    """Every weight and row is large, so that each term shows. It reads no key as zeros."""
    torch.manual_seed(0)
    model = recipe.build(Place()).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    ids = [f"{kind}{n}" for kind in "ui" for n in range(12)] + [
        "",
        *["a", "b", "c", "phone", "tv", "odd", "big"],
    ]
    keys = torch.cat([de.hash_keys(ids), (de.hash_keys([""]) << 16) + torch.arange(4)])
    for table in (each for each in model.modules() if isinstance(each, de.Table)):
        table.write(keys, torch.randn(len(keys), 4) / 2)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_losses_are_the_references_in_any_batch(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(hstu, "_CANDIDATES_IN_A_SEQUENCE", 3)
    monkeypatch.setattr(dlrm, "_FLOATS_IN_CACHE", 500)
    recipe = recipe_of(kind, LOG, tmp_path)
    model, examples = randomized(recipe), recipe._trained
    reference = Reference(model, LOG)
    with torch.no_grad():
        expected = torch.stack(
            [(reference.hstu if kind == "hstu" else reference.dlrm)(r) for r in LOG]
        )
    for which in (np.arange(60), np.array([0]), np.array([59, 3, 59, 31])):
        found = logits_of(model, examples[which])
        np.testing.assert_allclose(found, expected[which], rtol=1e-3, atol=2e-4)
    labels = torch.tensor([[row[label] for label in LABELS] for row in LOG])
    losses = -torch.where(labels == 1, expected, -expected).sigmoid().log().mean(1)
    torch.testing.assert_close(
        model.train()(model.microbatch(examples)), losses, rtol=1e-3, atol=2e-4
    )


@pytest.mark.parametrize("kind", ["hstu", "dlrm"])
@pytest.mark.parametrize("flipped", [7, 20, 33])
def test_a_label_changes_no_bit_until_a_later_second(kind, flipped, tmp_path):
    def logits(log):
        recipe = recipe_of(kind, log, tmp_path)
        return logits_of(randomized(recipe), recipe._trained)

    event = LOG[flipped]
    other = [*LOG[:flipped], event | {n: 1 - event[n] for n in LABELS}, *LOG[flipped + 1 :]]
    changed = [LOG[at] for at in np.flatnonzero((logits(LOG) != logits(other)).any(1))]
    assert changed and all(
        e["user"] == event["user"] and e["time"] > event["time"] for e in changed
    )


def test_the_interaction_has_the_gradient_of_its_products():
    x = torch.randn(3, 4 * 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(dlrm.DotInteraction(4, 2), x)


def test_many_candidates_share_one_history_and_do_not_see_each_other(tmp_path):
    slate = [LOG[-1] | {"item": f"i{n}", "time": LOG[-1]["time"] + 60} for n in range(12)]
    recipe = recipe_of("hstu", LOG + slate, tmp_path)
    model, candidates = randomized(recipe), recipe._trained[60:]
    [(sequences, tokens)] = model.collate(candidates).padding.shapes
    assert sequences == 1 and 12 < tokens < 12 + 6
    alone = np.concatenate([logits_of(model, candidates[n : n + 1]) for n in range(12)])
    np.testing.assert_allclose(logits_of(model, candidates), alone, atol=1e-5)


@pytest.mark.parametrize("kind", ["hstu", "dlrm"])
def test_random_labels_cannot_be_learned_and_others_can(kind, tmp_path):
    """`liked` is random. Each example is scored before it is learned, with all in the histories."""
    recipe = recipe_of(
        kind, impressions(4000, users=40), tmp_path, size=100, order="time", windows=4, dim=8
    )
    torch.manual_seed(0)
    model = recipe.build(Place())
    optimizers = torch.optim.Adam(model.parameters(), 0.02), de.EmbeddingOptimizer(model)
    for step in range(1, 41):
        model.train()(*recipe.microbatches(model, Place(), step)).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            recipe.score_ahead(step, lambda batches: [[*map(model.eval(), batches)]], Place())
    clicked = recipe.summary_of_windows()
    assert all(scores["AUC"] > 0.8 for scores in clicked.scores.values())
    assert all(abs(scores["AUC"] - 0.5) < 0.03 for scores in clicked.parts[0].scores.values())


@pytest.mark.parametrize("kind", ["hstu", "dlrm"])
def test_an_epoch_has_each_example_once_whatever_the_files_order(kind, tmp_path):
    log = [row | {"price": n} for n, row in enumerate(impressions(64))]
    recipe = recipe_of(kind, random.Random(0).sample(log, 64), tmp_path, size=32)
    assert recipe._trained.seconds_N.tolist() == [row["time"] for row in log]
    model, places = (
        recipe.build(Place()),
        [Place(data_rank=r, data_ranks=2, microbatches=3) for r in (0, 1)],
    )
    batches = [b for step in (1, 2) for p in places for b in recipe.microbatches(model, p, step)]
    prices = torch.cat([batch.inputs.numbers_NF[: batch.size, 0] for batch in batches])
    assert len(prices) == len(prices.unique()) == 64


def test_dropout_has_its_rate_and_changes_with_the_key_the_column_and_the_step(tmp_path):
    model = recipe_of("dlrm", LOG, tmp_path, dropout=0.25).build(Place())
    first, second = (model._dropout(torch.ones(2000, 8), torch.arange(2000), s) for s in (1, 2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first.mean(0) - 1).abs().max() < 0.05
    correlations = torch.cat([first[1:], first[:-1], second[1:]], 1).T.corrcoef()
    assert (correlations - torch.eye(24)).abs().max() < 0.1


def test_user_dropout_reads_users_as_new_in_training_alone(tmp_path):
    recipe = recipe_of("dlrm", LOG, tmp_path, user_dropout=1.0)
    model = randomized(recipe)
    batch = model.microbatch(recipe._trained)
    with torch.no_grad():
        losses, logits = model.train()(batch), model.eval()(batch)
        model.lookup["f1"].table.write(de.hash_keys(["u1"]), torch.ones(1, 4))
        assert model.train()(batch).equal(losses) and not model.eval()(batch).equal(logits)


@pytest.mark.parametrize("kind", ["hstu", "dlrm"])
def test_a_device_gives_the_cpus_losses(device, kind, tmp_path):
    if device.type == "cpu":
        pytest.skip("it needs a GPU, or --device emulated")
    recipe = recipe_of(kind, LOG, tmp_path, ttl="2h", dropout=0.2, user_dropout=0.5)

    def losses_on(where):
        torch.manual_seed(0)
        model, losses = recipe.build(Place()).to(where), []
        optimizer = de.EmbeddingOptimizer(model)
        for step in (1, 2, 3):
            losses.append(model(to_device(*recipe.microbatches(model, Place(), step), where)).sum())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return [loss.item() for loss in losses]

    assert losses_on(device) == pytest.approx(losses_on(CPU), rel=1e-5)
