"""Losses, gradients and rankings against the plain reference, from the log's file onwards."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_dynemb as de
from megatron_dynemb.layers.negatives import Negatives
from megatron_dynemb.recipes.hstu import preparing
from megatron_dynemb.recipes.hstu.batches import Collator, Prior
from megatron_dynemb.recipes.hstu.config import PRESETS, HSTUConfig
from megatron_dynemb.recipes.hstu.microbatch import Microbatch
from megatron_dynemb.recipes.hstu.model import Retriever
from megatron_dynemb.recipes.prefixes import Prefixes
from megatron_dynemb.recipes.run.settings import TrainConfig
from tests.recipes.hstu.reference import Reference, ids_of
from tests.recipes.shop import ITEMS, random_shop, written

SHOP = random_shop([6, 2, 4, 4, 9, 3, 5])  # more lengths than buckets
TRAINED = ["u0", "u1", "u2", "u3", "u5", "u6"]
KEYS = de.hash_keys(ITEMS)
PAPER = replace(PRESETS["movielens"].recipe, task="next-basket", dim=8, max_length=5)
CONFIGS = {
    "everything": HSTUConfig(dim=8, max_length=5),
    "no actions": HSTUConfig(dim=8, max_length=5, actions=False, normalize=True, temperature=0.5),
    "no user": HSTUConfig(dim=8, max_length=5, user_table=False, categories=False, top_k=40),
    "paper": PAPER,
    "shared": HSTUConfig(dim=8, max_length=5, shared_negatives=True, mask_seen=True),
}


class Case:
    """Every weight and row is large and random, so that each term shows in the logits."""

    def __init__(self, config, folder):
        self.config = config = replace(config, data=str(written(SHOP, folder / "shop.csv")))
        data = preparing.data_of(preparing.read(config))
        tokens = data.tokens(config)
        self.collator = Collator(
            history=Prefixes.whole(data.baskets), catalog=data.catalog, tokens=tokens
        )
        torch.manual_seed(0)
        self.model = Retriever(config, TrainConfig(steps=1), tokens).eval()
        for parameter in self.model.parameters():
            torch.nn.init.normal_(parameter, std=0.4)
        self.tables = {each.name: each for each in self.model.modules() if type(each) is de.Table}
        rows = {}
        for name, table in self.tables.items():
            ids = ids_of(SHOP)[name]
            rows[name] = {each: torch.randn(config.dim).requires_grad_() for each in ids}
            counts = torch.arange(len(ids)) ** 2 + 20 if name == "items" else None
            table.write(de.hash_keys(ids), torch.stack([*rows[name].values()]), scores=counts)
        weights = {n: w.detach().clone().requires_grad_() for n, w in self.model.named_parameters()}
        self.reference = Reference(config, weights, rows)

    def numbers(self, users):
        return np.array(
            [self.collator.baskets.user_number(key) for key in de.hash_keys(users).tolist()]
        )

    def microbatch(self, keys_N, log_probs_N, users=TRAINED):
        config, lengths = self.config, np.array([len(SHOP[user]) - 1 for user in users])
        histories, targets = self.collator.for_training(
            self.numbers(users),
            0 * lengths,
            lengths,
            mask_seen=config.mask_seen,
        )
        drawn = Negatives.drawn(*(each.repeat(len(users), 1) for each in (keys_N, log_probs_N)))
        if config.shared_negatives:
            keys_N, log_weights_N = Negatives(*(each[0] for each in drawn)).merged()
            drawn = Negatives(keys_N, log_weights_N.expand(len(users), -1))
        return Microbatch(histories, targets, drawn.without(histories.has(drawn.keys)))

    def losses(self, keys_N, log_probs_N):
        return self.model(self.microbatch(keys_N, log_probs_N))

    def full_softmax_losses(self):
        return torch.stack([x for user in TRAINED for x in self.reference.losses(user, SHOP[user])])


@pytest.fixture(params=CONFIGS)
def case(request, tmp_path):
    return Case(CONFIGS[request.param], tmp_path)


def test_with_each_item_drawn_once_the_loss_and_gradients_are_the_full_softmaxs(case):
    losses = case.losses(KEYS, torch.full((len(ITEMS),), 1 / len(ITEMS)).log())
    expected = case.full_softmax_losses()
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)

    losses.sum().backward()
    expected.sum().backward()
    de.finalize_embedding_grads(case.model)
    for name, weight in case.model.named_parameters():
        wanted = case.reference.weights[name].grad
        torch.testing.assert_close(weight.grad, wanted, rtol=1e-3, atol=1e-3)
    for name, table in case.tables.items():
        used = {
            id: row.grad for id, row in case.reference.rows[name].items() if row.grad is not None
        }
        keys, order = de.hash_keys([*used]).sort()
        wanted = keys, torch.stack([*used.values()])[order]
        torch.testing.assert_close(table.grad(), wanted, rtol=1e-3, atol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("by", ["frequency", "uniform"])
def test_the_correction_makes_the_tables_samples_approach_the_full_softmax(by, tmp_path):
    case = Case(CONFIGS["everything"], tmp_path)
    losses = case.losses(*case.model.head.softmax.table.sample(200_000, seed=0, by=by))
    torch.testing.assert_close(losses, case.full_softmax_losses(), rtol=0, atol=0.03)


@torch.no_grad()
@pytest.mark.parametrize("exclude_seen", [False, True])
def test_recommendations_are_the_best_of_all_items_after_the_latest_baskets(case, exclude_seen):
    case.reference.config = replace(case.config, exclude_seen=exclude_seen)
    # Each user has other candidates, and none of them is seen if that would exclude it.
    seen = {user: {item for basket in SHOP[user] for item in basket.actions} for user in SHOP}
    bonuses = [
        {item: 0.1 * n for n, item in enumerate(ITEMS[u::3]) if not (exclude_seen and item in had)}
        for u, had in enumerate(seen.values())
    ]
    prior = Prior(
        histories=np.repeat(np.arange(len(SHOP)), [*map(len, bonuses)]),
        items=de.hash_keys([item for each in bonuses for item in each]).numpy(),
        bonuses=np.array([bonus for each in bonuses for bonus in each.values()], np.float32),
    )
    options = {"k": case.config.top_k, "exclude_seen": exclude_seen, "weights": (0.0, 4.0)}
    microbatch = case.collator.for_ranking(case.numbers([*SHOP]), 5, prior=prior, **options)
    for user, its, *lists in zip(SHOP, bonuses, *case.model(Microbatch(*microbatch)), strict=True):
        for weight, keys_K, scores_K in zip(options["weights"], *lists, strict=True):
            weighted = {item: weight * bonus for item, bonus in its.items()}
            expected, filled = (
                case.reference.ranking(user, SHOP[user], weighted),
                scores_K.isfinite(),
            )
            assert keys_K[filled].tolist() == de.hash_keys([*expected]).tolist()
            assert scores_K[filled].tolist() == pytest.approx([*expected.values()], abs=1e-4)


def test_only_attention_sees_padding(tmp_path):
    case, seen = Case(CONFIGS["everything"], tmp_path), []
    block = case.model.blocks["1"]
    block.register_forward_pre_hook(lambda module, inputs: seen.append(inputs))
    case.losses(KEYS, torch.zeros(len(KEYS)))
    [(x_TD, padding, _)] = seen
    assert (
        len(x_TD) == 11 + 3 + 7 + 7 + 5 + 9
    )  # a user's token, and two for each basket but the last
    assert padding.shapes == [(2, 5), (2, 7), (1, 9), (1, 11)]


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.count += 1
        return operation(*arguments, **keywords or {})


def test_the_number_of_operations_does_not_depend_on_the_batch_size(case):
    def count(copies):
        with Operations() as operations:
            microbatch = case.microbatch(KEYS, torch.zeros(len(KEYS)), copies * TRAINED)
            case.model(microbatch).sum().backward()
        return operations.count

    count(20)  # the tables' buffers grow
    assert count(2) == count(20) > 100


@pytest.mark.parametrize("where", ["dropout", "block_dropout"])
def test_dropout_acts_in_training_alone(where, tmp_path):
    case = Case(replace(PAPER, **{"dropout": 0.0, "block_dropout": 0.0, where: 0.3}), tmp_path)
    drawn = KEYS, torch.zeros(len(KEYS))
    assert torch.equal(case.losses(*drawn), case.losses(*drawn))
    case.model.train()
    assert not torch.equal(case.losses(*drawn), case.losses(*drawn))
