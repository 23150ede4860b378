"""What the steps of a run train on, and what they must never see."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb.recipes.hstu.config import HSTUConfig
from megatron_dynemb.recipes.hstu.recipe import Retrieval
from megatron_dynemb.recipes.run.recipe import Place, examples_of_step, to_device
from megatron_dynemb.recipes.run.settings import RecipeError, TrainConfig
from tests.devices import CPU
from tests.recipes.shop import ITEMS, Basket, random_shop, written

SHOP = random_shop([1, 2, 3, 4, 5, 6, 7, 12, 12])
TRAINING = TrainConfig(steps=3, batch_size=7)


def recipe_of(shop, folder, training=TRAINING, **changes):
    data = str(written(shop, folder / "shop.csv"))
    return Retrieval(HSTUConfig(data=data, dim=4, max_length=3, negatives=5, **changes), training)


def contents(recipe, step, *, ranks=1, microbatches=1):
    """Each history of the step: its user, its times, its own items and its negatives."""
    model, found = recipe.build(Place()), []
    counts = torch.arange(len(ITEMS)) % 2
    model.head.softmax.table.write(de.hash_keys(ITEMS), torch.zeros(len(ITEMS), 4), scores=counts)
    for rank in range(ranks):
        place = Place(data_rank=rank, data_ranks=ranks, microbatches=microbatches)
        batches = recipe.microbatches(model, place, step)
        assert len(batches) == microbatches
        for histories, negatives in ((each.histories, each.negatives) for each in batches):
            times = histories.seconds_S.split(histories.histories_S.bincount().tolist())
            own = histories.own.values.split(histories.own.offsets.diff().tolist())
            keys = negatives.keys.expand(len(own), -1)
            parts = zip(histories.features["users"], times, own, keys, strict=True)
            found += [[each.tolist() for each in history] for history in parts]
    return sorted(found)


def test_steps_run_through_shuffled_epochs_from_any_start():
    steps = [examples_of_step(step, examples=10, batch_size=25, seed=0) for step in (2, 1)]
    epochs = np.concatenate(steps[::-1]).reshape(5, 10)
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 5


@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 4), (2, 3), (3, 2)])
@pytest.mark.parametrize("shared", [False, True])
def test_a_step_is_the_same_in_any_layout(ranks, microbatches, shared, tmp_path):
    recipe = recipe_of(SHOP, tmp_path, shared_negatives=shared)
    assert contents(recipe, 2, ranks=ranks, microbatches=microbatches) == contents(recipe, 2)


@pytest.mark.parametrize("seed", range(20))
def test_ranks_and_microbatches_get_similar_numbers_of_tokens(seed):
    rng = np.random.default_rng(seed)
    ranks, microbatches = rng.integers(1, 5, 2)
    tokens = rng.geometric(0.05, ranks * microbatches + rng.integers(100 * (seed > 3) + 1))
    places = [Place(data_rank=r, data_ranks=ranks, microbatches=microbatches) for r in range(ranks)]
    shares = [place.share_by(tokens) for place in places]
    assert sorted(i for of_rank in shares for each in of_rank for i in each) == [
        *range(len(tokens))
    ]
    loads = np.array([[tokens[each].sum() for each in of_rank] for of_rank in shares])
    assert loads.shape == (ranks, microbatches) and loads.all()
    assert np.ptp(loads.sum(1)) <= tokens.max()
    assert (np.abs(loads - loads.mean(1, keepdims=True)) <= tokens.max()).all()


@pytest.mark.parametrize("negatives", [29, 30])
def test_shared_negatives_are_all_items_once_there_are_no_more(negatives, tmp_path):
    recipe = recipe_of(SHOP, tmp_path, shared_negatives=True, negatives_by="uniform")
    recipe.config = replace(recipe.config, negatives=negatives)
    [keys] = {tuple(history[-1]) for history in contents(recipe, 1)}
    assert (len(keys) == len(ITEMS)) == (negatives == len(ITEMS))


def test_an_epoch_has_each_user_with_something_to_predict_once(tmp_path):
    lengths = {user: len(times) for user, times, *_ in contents(recipe_of(SHOP, tmp_path), 1)}
    users = de.hash_keys([*SHOP][2:]).tolist()
    assert lengths == dict(zip(users, [1, 2, 3, 3, 3, 3, 3], strict=True))


def test_windows_reach_all_of_a_long_history(tmp_path):
    recipe = recipe_of({"u": SHOP["u7"]}, tmp_path, replace(TRAINING, batch_size=100))
    starts = {times[0] for _, times, *_ in contents(recipe, 1)}
    assert starts == {basket.seconds for basket in SHOP["u7"][:8]}


def test_the_step_and_the_seed_change_the_negatives(tmp_path):
    recipes = [recipe_of(SHOP, tmp_path, replace(TRAINING, seed=seed)) for seed in (0, 1)]
    drawn = [tuple(each[-1]) for r in recipes for step in (1, 2) for each in contents(r, step)]
    assert len(set(drawn)) == 4 * 7


@pytest.mark.parametrize(("by", "unused_too"), [("frequency", False), ("uniform", True)])
def test_negatives_are_drawn_as_asked(by, unused_too, tmp_path):
    histories = contents(recipe_of(SHOP, tmp_path, negatives_by=by), 1)
    drawn = {key for *_, negatives in histories for key in negatives}
    assert bool(drawn & set(de.hash_keys(ITEMS[::2]).tolist())) == unused_too


def test_an_items_frequency_is_the_number_of_histories_that_held_it(tmp_path):
    recipe, counts = recipe_of(SHOP, tmp_path), Counter()
    model = recipe.build(Place())
    optimizer = de.EmbeddingOptimizer(model)
    for step in (1, 2):
        [microbatch] = recipe.microbatches(model, Place(), step)
        assert microbatch.negatives.keys.shape == (7, 0 if step == 1 else 5)
        counts.update(microbatch.histories.own.values.tolist())
        model(microbatch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model.head.softmax.table.scores(torch.tensor([*counts])).tolist() == [*counts.values()]


@pytest.mark.parametrize("new_items", [False, True])
def test_a_device_gives_the_cpus_losses_and_lists(device, new_items, tmp_path):
    if device.type == "cpu":
        pytest.skip("it needs a GPU, or --device emulated")
    options = dict.fromkeys(["exclude_seen", "mask_seen", "shared_negatives"], new_items)
    recipe = recipe_of(SHOP, tmp_path, dropout=0.0, **options)

    def results_on(where):
        torch.manual_seed(0)
        model, losses = recipe.build(Place()).to(where), []
        optimizer = de.EmbeddingOptimizer(model)
        for step in (1, 2, 3):
            [microbatch] = recipe.microbatches(model, Place(), step)
            losses.append(model(to_device(microbatch, where)).sum())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()

        def predict(batches):
            return [[to_device(model(to_device(batch, where)), CPU) for batch in batches]]

        with torch.no_grad():
            answers = recipe._evaluator.recommend(predict, Place(), 10, (0.0, 1.0))
        lists = [each.tolist() for answer in answers for each in answer]
        return [loss.item() for loss in losses], lists

    losses, lists = results_on(CPU)
    assert results_on(device) == (pytest.approx(losses, rel=1e-5), lists)


@pytest.mark.parametrize(("validate", "held_out"), [(False, 1), (True, 2)])
def test_held_out_baskets_reach_neither_training_nor_ranking(validate, held_out, tmp_path):
    def seen_by_the_model(replaced):
        shop = {user: list(baskets) for user, baskets in SHOP.items() if len(baskets) > 3}
        for baskets in shop.values():
            for t in range(-replaced, 0):
                baskets[t] = Basket(baskets[t].seconds + 60, {ITEMS[0]: "buy"})
        recipe = recipe_of(shop, tmp_path, replace(TRAINING, validate=validate))
        torch.manual_seed(0)
        model, logits = recipe.build(Place()).eval(), []

        def predict(batches):
            outputs = [model(batch) for batch in batches]
            logits.extend(each.tolist() for _, each in outputs)
            return [outputs]

        with torch.no_grad():
            recipe.evaluate(predict, Place())
        return contents(recipe, 1), logits

    steps, logits = seen_by_the_model(0)
    assert seen_by_the_model(held_out) == (steps, logits)
    other_steps, other_logits = seen_by_the_model(held_out + 1)
    assert other_steps != steps
    assert other_logits != logits


@pytest.mark.parametrize(
    ("changes", "trained"),
    [
        ({}, 11),
        ({"validate": True}, 10),
        ({"patience": 3}, 10),
        ({"patience": 3, "validate": True}, 10),
        ({"holdout": "none"}, 12),
        ({"holdout": "none", "patience": 3}, 11),
    ],
)
def test_training_and_validation_end_before_what_is_held_out(changes, trained, tmp_path):
    """The user has 12 baskets. The last that the model reads predicts the last that it learns."""
    training, times = replace(TRAINING, batch_size=100, **changes), [b.seconds for b in SHOP["u7"]]
    recipe, read = recipe_of({"u": SHOP["u7"]}, tmp_path, training), []
    assert max(window[-1] for _, window, *_ in contents(recipe, 1)) == times[trained - 2]

    def predict(batches):
        read.extend(int(batch.histories.seconds_S[-1]) for batch in batches)
        return [[recipe.build(Place()).eval()(batch) for batch in batches]]

    if training.patience:
        with torch.no_grad():
            recipe.validate(predict, Place())
        assert read == [times[trained - 1]]
        assert max(w[-1] for _, w, *_ in contents(recipe.on_all_data(), 1)) == times[-2]


@pytest.mark.parametrize(
    ("shop", "changes", "cause"),
    [
        (random_shop([2, 1]), {}, "no user has 3 baskets.*--holdout none.*--task leave-one-out"),
        (
            {"u": [Basket(1_600_000_000 + t, {ITEMS[0]: "buy"}) for t in range(4)]},
            {"exclude_seen": True},
            "nothing is left to predict",
        ),
        (SHOP, {"user_column": "shopper"}, "found no column 'shopper' for the user"),
    ],
)
def test_a_log_that_is_of_no_use_is_refused(shop, changes, cause, tmp_path):
    with pytest.raises(RecipeError, match=cause):
        recipe_of(shop, tmp_path, **changes)


def test_the_column_flags_reach_the_reader(tmp_path):
    rows = ["a;b;c;d;e", "7;x;01/02/2024;tap;1", "7;y;02/01/2024;tap;2", "7;z;02/01/2024;tap;3"]
    (tmp_path / "log.csv").write_text("\n".join([*rows, ";z;03/01/2024;tap;4"]))
    (tmp_path / "things.csv").write_text("item,f,g\nx,Ex,k\ny,Why,k\n")
    columns = dict(zip(["user", "item", "time", "action", "basket"], "abcde", strict=True))
    columns |= {"name": "f", "category": "g"}
    config = HSTUConfig(
        data=str(tmp_path / "log.csv"),
        items=str(tmp_path / "things.csv"),
        date_order="dmy",
        drop_missing=True,
        **{f"{role}_column": name for role, name in columns.items()},
    )
    counts, found, *_ = Retrieval(config, TRAINING).description.splitlines()
    assert counts.endswith("3 events of 3 items, in 3 baskets of 1 users; 1 rows left out")
    assert dict(pair.split(" = ") for pair in found[len("Columns: ") :].split(", ")) == columns
    other_order = Retrieval(replace(config, date_order="mdy"), TRAINING)
    assert other_order.fingerprint != Retrieval(config, TRAINING).fingerprint
