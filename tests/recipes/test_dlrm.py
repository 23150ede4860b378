"""The DLRM recipe: its features, its split, its scores, and whole runs on made-up purchases."""

import dataclasses
import functools
import math
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import megatron_dynemb as de
from megatron_dynemb import cli
from megatron_dynemb.recipes.dlrm import purchases, scoring
from megatron_dynemb.recipes.dlrm.config import PRESETS, DlrmConfig
from megatron_dynemb.recipes.dlrm.features import SALES_DAYS, Features
from megatron_dynemb.recipes.dlrm.model import Dlrm
from megatron_dynemb.recipes.dlrm.purchases import ATTRIBUTES, DAY
from megatron_dynemb.recipes.dlrm.recipe import DiscountRecipe
from megatron_dynemb.recipes.registry import load_recipe
from megatron_dynemb.recipes.run.recipe import Place, fingerprint_of
from megatron_dynemb.recipes.run.settings import RecipeError, RunConfig, TrainConfig
from tests.recipes.training import metrics_of

TRAINING = TrainConfig(steps=40, batch_size=32, lr=0.02)


def shop(baskets=400):
    """Four baskets a day, shuffled. Two stores discount opposite products, which no rate shows."""
    draw = np.random.default_rng(0)
    basket = draw.permutation(np.repeat(np.arange(baskets), draw.integers(1, 6, baskets)))
    product, store = draw.integers(12, size=len(basket)), draw.integers(2, size=baskets)[basket]
    discounted, kind = (product + store) % 2 == 0, draw.integers(3, size=len(basket))
    return {
        "household_id": draw.integers(9, size=baskets)[basket],
        "store_id": store,
        "basket_id": 10_000 - basket,
        "product_id": product + 2**40,
        "quantity": 1 + discounted,
        "sales_value": 3.0 - discounted,
        "retail_disc": 0.5 * (discounted & (kind == 0)),
        "coupon_disc": 0.5 * (discounted & (kind == 1)),
        "coupon_match_disc": 0.5 * (discounted & (kind == 2)),
        "transaction_timestamp": (basket // 2 * (DAY // 2)).astype("M8[s]").astype("M8[ns]"),
    }


def write(folder, columns):
    """The catalog lacks product 11, and has nulls for every third."""
    texts = [f"kind {i % 2}" if i % 3 else None for i in range(11)]
    catalog = {"product_id": np.arange(11) + 2**40, **dict.fromkeys(ATTRIBUTES, texts)}
    catalog["manufacturer_id"] = np.arange(11) % 2
    paths = folder / "transactions.parquet", folder / "products.parquet"
    for path, content in zip(paths, (columns, catalog), strict=True):
        pyarrow.parquet.write_table(pyarrow.table(content), path)
    return paths


def days_of(columns):
    return columns["transaction_timestamp"].astype("M8[s]").astype(int) / DAY


def test_features_are_what_a_loop_over_earlier_purchases_finds(tmp_path):
    columns = shop()
    data, labels = purchases.read(*write(tmp_path, columns))
    features, chosen = Features(data, recent_sales=True), np.array([399, 0, 200, 201, 30])
    batch, days, baskets = features.batch(chosen), days_of(columns), columns["basket_id"]
    in_order = sorted(set(zip(days, baskets, strict=True)))
    alike = np.array([0, 1, 2, 3, 2, 1, 0, 1, 2, 3, 2, 4])[columns["product_id"] - 2**40]
    for b, (day, basket) in enumerate(in_order[i] for i in chosen):
        (rows,), own = np.nonzero(baskets == basket), batch.baskets_N == b
        products, household = columns["product_id"][rows], columns["household_id"][rows[0]]
        theirs = set(baskets[columns["household_id"] == household])
        before = [other for _, other in in_order[: chosen[b]] if other in theirs]
        previous = columns["product_id"][np.isin(baskets, before[-1:])]
        for name, ids in (("basket", products), ("previous basket", previous)):
            values, offsets, _ = batch.of_baskets[name]
            assert values[offsets[b] : offsets[b + 1]].tolist() == ids.tolist()
        assert batch.of_baskets["household"][b] == household
        assert batch.of_baskets["store"][b] == columns["store_id"][rows[0]]
        assert batch.of_purchases["product"][own].tolist() == products.tolist()
        texts = [f"kind {i % 2}" if i % 3 and i < 11 else "" for i in products - 2**40]
        assert torch.equal(batch.of_purchases["department"][own], de.hash_keys(texts))
        assert labels[features.places(chosen)][own].tolist() == [*(columns["quantity"][rows] == 2)]
        for row, numbers in zip(rows, batch.dense_NF[own], strict=True):
            ages = day - days[columns["product_id"] == columns["product_id"][row]]
            counts = [sum(alike[rows] == alike[row])]
            counts += [sum((ages > 0) & (ages <= window)) for window in SALES_DAYS]
            assert (2 * numbers[-len(counts) :]).expm1().round().tolist() == counts


def _seen(folder, columns, *, validate):
    """A digest of all that a run's steps, its model's evaluation and its baselines are given."""
    training = dataclasses.replace(TRAINING, validate=validate)
    recipe = DiscountRecipe(*purchases.read(*write(folder, columns)), DlrmConfig(), training)
    steps = [recipe.microbatches(None, Place(), step) for step in range(1, 11)]  # over an epoch
    seen = [(vars(batch), labels) for ((batch, labels),) in steps]

    def predict(microbatches):
        seen.extend(vars(batch) for batch, _ in microbatches)
        return [[torch.zeros(len(batch.baskets_N)) for batch, _ in microbatches]]

    def measure(logits, labels):
        seen.append(torch.from_numpy(logits))

    with mock.patch.object(scoring, "measure", measure):
        recipe.evaluate(predict, Place())
    leaves = torch.utils._pytree.tree_leaves(seen)
    return fingerprint_of(*(leaf.numpy() for leaf in leaves if leaf is not None))


@pytest.mark.parametrize(("validate", "last_trained_day"), [(False, 71.5), (True, 43.5)])
def test_no_price_and_no_held_out_label_is_seen(tmp_path, validate, last_trained_day):
    seen, columns = functools.partial(_seen, tmp_path, validate=validate), shop()
    days = days_of(columns)

    def relabelled(where):
        flipped = np.where(where, columns["quantity"] == 1, columns["quantity"] == 2) * 9.0
        rest = dict.fromkeys(
            ["coupon_disc", "coupon_match_disc", "sales_value", "quantity"], 0 * days
        )
        return columns | rest | {"retail_disc": flipped}

    assert seen(relabelled(days > last_trained_day)) == seen(columns)
    assert seen(relabelled(days >= last_trained_day)) != seen(columns)


def test_tuning_sees_no_purchase_of_the_test_split(tmp_path):
    columns = shop()
    other = columns | {"product_id": np.where(days_of(columns) > 71.5, 7, columns["product_id"])}
    for validate in (True, False):
        ours, theirs = (_seen(tmp_path, each, validate=validate) for each in (columns, other))
        assert (ours == theirs) == validate


@given(st.lists(st.tuples(st.integers(-2, 2), st.booleans()), max_size=20))
def test_auc_counts_pairs_and_log_loss_is_torchs(pairs):
    logits, labels = map(np.array, zip(*pairs, (0.5, True), (1, False), strict=True))
    wins = [(a > b) + (a == b) / 2 for a in logits[labels] for b in logits[~labels]]
    loss = torch.nn.BCEWithLogitsLoss()(torch.tensor(logits), torch.tensor(labels).double())
    expected = {"AUC": np.mean(wins), "log loss": float(loss)}
    assert scoring.measure(logits, labels) == pytest.approx(expected)


def test_a_products_rate_is_drawn_towards_the_overall_rate():
    labels, weights = np.array([True, True, False, False]), np.array([1, 1, 1, 5.0])
    logits = scoring.product_rate(np.array([7, 7, 7, -1]), labels, weights, np.array([7, 3, -1]))
    rates = [2.125 / 3.5, 0.25, 0.125 / 5.5]
    assert logits.tolist() == pytest.approx([math.log(rate / (1 - rate)) for rate in rates])


def test_a_split_that_leaves_nothing_to_train_on_is_refused(tmp_path):
    data = purchases.read(*write(tmp_path, shop()))
    with pytest.raises(RecipeError, match="--held-out-days 100 leaves 0 purchases to train on"):
        DiscountRecipe(*data, DlrmConfig(held_out_days=100), TRAINING)


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_splitting_the_mlps_is_refused(kind, tmp_path, capsys):
    flags = [f"--{kind}-model-parallel-size", "2", "--out", str(tmp_path)]
    assert cli.main(["train", "--model", "dlrm", *flags]) == 2
    assert "keeps its small MLPs whole" in capsys.readouterr().err


def _load_shop(paths, config, cache):
    return DiscountRecipe(*purchases.read(*paths), config.recipe, config.training)


@pytest.fixture(scope="module")
def run(train, tmp_path_factory):
    """`run(flags)` trains on `shop()`, and gives the run's folder."""
    load = functools.partial(_load_shop, write(tmp_path_factory.mktemp("shop"), shop()))
    preset = RunConfig(recipe=DlrmConfig(table_lr=0.05), training=TRAINING)

    @functools.cache
    def run(flags):
        out = tmp_path_factory.mktemp("run")
        with mock.patch.dict(PRESETS, shop=preset):
            outcome = train(
                f"--model dlrm --preset shop --out {out} --log-interval 1 {flags}", load_recipe=load
            )
        assert set(outcome.results) == {0}
        return out

    return run


def test_it_learns_what_the_products_rate_cannot(run):
    scores = metrics_of(run("--ranks 1 --microbatches 1"))["result"]["scores"]
    assert scores["DLRM"]["AUC"] > 0.99 and scores["product's rate"]["AUC"] < 0.6


def test_the_export_scores_as_the_run_did(run, tmp_path):
    folder, model = run("--ranks 2 --microbatches 2 --steps 4"), Dlrm(DlrmConfig()).eval()
    de.load_export(model, folder / "export" / "tables")
    with de.without_tables(*(model.sparse[name].table.name for name in model.sparse)):
        model.load_state_dict(torch.load(folder / "export" / "dense.pt"))
    data, labels = purchases.read(*write(tmp_path, shop()))
    with torch.no_grad():
        logits = model((Features(data, recent_sales=True).batch(np.arange(288, 400)), None))
    scores = scoring.measure(logits.double().numpy(), labels[data.offsets[288] :])
    assert scores == pytest.approx(metrics_of(folder)["result"]["scores"]["DLRM"], rel=1e-5)
    with np.load(folder / "export" / "products.npz") as products:
        assert products["product"][1] == 2**40 + 1
        assert products["brand"][1] == de.hash_keys(["kind 1"])


def test_two_ranks_with_mixed_shardings_have_the_losses_of_one(run):
    layouts = "--ranks 1 --microbatches 1 --steps 4", "--ranks 2 --microbatches 2 --steps 4"
    one, two = ([p["loss"] for p in metrics_of(run(flags))["training"]] for flags in layouts)
    assert len(one) == 4 and two == pytest.approx(one, rel=1e-5)


def test_it_trains_in_bf16_and_without_recent_sales(run):
    folder = run("--ranks 1 --microbatches 1 --bf16 --no-recent-sales")
    assert metrics_of(folder)["result"]["scores"]["DLRM"]["AUC"] > 0.99


def test_the_complete_journey_splits_as_the_manual_says():
    preset = PRESETS["demo"]
    recipe = dataclasses.replace(preset.recipe, recent_sales=False)
    description = load_recipe(dataclasses.replace(preset, recipe=recipe), None).description
    assert "1,355,001 purchases to train on, in 144,086 baskets; 50.6%" in description
