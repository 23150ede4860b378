"""The model against plain loops over one user at a time, and what it must not see."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_dynemb.recipes.batches import Negatives, NegativeSampler, collate
from megatron_dynemb.recipes.config import ModelConfig
from megatron_dynemb.recipes.next_basket import NextBasketModel
from megatron_dynemb.recipes.ranking import recommend
from tests.recipes.logs import log_of, random_users

CONFIG = ModelConfig(dim=8, blocks=2, heads=2, max_baskets=6)
USERS = random_users([6, 2, 4, 1])
LOG = log_of(USERS)
ITEMS = np.unique(LOG.items).tolist()


@pytest.fixture
def model():
    """Every weight and row is large and random, so that each term shows in the logits."""
    torch.manual_seed(0)
    model = NextBasketModel(CONFIG, seed=0).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.items.write(torch.tensor(ITEMS), torch.randn(len(ITEMS), CONFIG.dim))
    return model


def norm(x):
    return (x - x.mean()) / (x.var(correction=0) + 1e-6).sqrt()


def bias_between(bias, seconds, t, s):
    bucket = int(2 * math.log2(1 + (seconds[t] - seconds[s]) / 60))
    return bias.position[t - s] + bias.time[bucket]


def reference_block(block, tokens, seconds):
    projected = [F.silu(block.uvqk(norm(x))).view(4, CONFIG.heads, -1) for x in tokens]
    outputs = []
    for t, (u, _, q, _) in enumerate(projected):
        attended = torch.zeros_like(u)
        for s, (_, v, _, k) in enumerate(projected[: t + 1]):
            for h in range(CONFIG.heads):
                weight = F.silu(q[h] @ k[h] + bias_between(block.bias, seconds, t, s))
                attended[h] += weight * v[h] / CONFIG.max_baskets
        outputs.append(tokens[t] + block.out(norm(attended.flatten()) * u.flatten()))
    return outputs


def reference_logits(model, log, window):
    """The logit of every item for the basket after `window`, from that window alone."""
    rows = dict(zip(ITEMS, model.items.read(torch.tensor(ITEMS)), strict=True))
    baskets = [log.items_in(range(b, b + 1)).tolist() for b in window]
    seconds = [log.seconds[b] for b in window]
    tokens = [sum(rows[i] for i in basket) / len(basket) * CONFIG.dim**0.5 for basket in baskets]
    for block in model.encoder.blocks:
        tokens = reference_block(block, tokens, seconds)
    states = [norm(x) for x in tokens]

    head, t = model.repeat, len(baskets) - 1
    counts = dict.fromkeys(ITEMS, torch.zeros(()))
    for s, basket in enumerate(baskets):
        q, k = head.query_key(states[t])[: CONFIG.dim], head.query_key(states[s])[CONFIG.dim :]
        for item in basket:
            weight = torch.exp(q @ k / CONFIG.dim + bias_between(head.bias, seconds, t, s) + 2)
            counts[item] = counts[item] + weight
    logits = {}
    for item, row in rows.items():
        gain = 1.5 + 0.1 * (head.user_gain(states[t])[0] + head.item_gain(states[t]) @ row)
        logits[item] = model.query(states[t]) @ row + gain * torch.log(1 + counts[item])
    return logits


def full_softmax_losses(model):
    losses = []
    for user, baskets in enumerate(USERS):
        for t in range(1, len(baskets)):
            logits = reference_logits(model, LOG, LOG.of_user(user)[:t])
            log_total = torch.stack(list(logits.values())).logsumexp(0)
            losses.append(sum(log_total - logits[item] for item in baskets[t]) / len(baskets[t]))
    return torch.stack(losses)


def whole(log):
    return collate(log, [log.of_user(user) for user in range(log.num_users)])


def test_with_every_item_as_a_negative_the_loss_and_gradients_are_the_full_softmaxs(model):
    everything = Negatives(items_N=torch.tensor(ITEMS), log_expected_N=torch.zeros(len(ITEMS)))
    losses, expected = model(whole(LOG), everything), full_softmax_losses(model)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)

    parameters = list(model.parameters())
    gradients = torch.autograd.grad(losses.sum(), parameters)
    expected_gradients = torch.autograd.grad(expected.sum(), parameters)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_the_correction_makes_skewed_negatives_approach_the_full_softmax(model):
    negatives = NegativeSampler(LOG, power=2.0).draw(200_000, np.random.default_rng(0))
    losses = model(whole(LOG), negatives)
    torch.testing.assert_close(losses, full_softmax_losses(model), rtol=0, atol=0.03)


@torch.no_grad()
def test_recommendations_are_the_best_of_all_items_after_the_latest_baskets(model):
    log = log_of([USERS[0] + USERS[1], *USERS[1:]])
    users = np.array([2, 0, 3, 1])
    for user, top in zip(users, recommend(model, log, users, 10), strict=True):
        logits = reference_logits(model, log, log.of_user(user)[-CONFIG.max_baskets :])
        assert top.tolist() == sorted(logits, key=logits.get, reverse=True)[:10]


def test_recommending_turns_dropout_off(model):
    users = np.arange(len(USERS))
    expected = recommend(model, LOG, users, 10)
    np.testing.assert_array_equal(recommend(model.train(), LOG, users, 10), expected)


@torch.no_grad()
@pytest.mark.parametrize("changed", range(1, 6))
def test_no_logit_for_a_basket_depends_on_its_items_its_time_or_later_baskets(model, changed):
    def logits_of(log):
        histories = whole(log)
        prediction, rows = model.predict(histories, torch.tensor(ITEMS))
        logits = prediction.query_BTD[0] @ rows.T
        columns = [ITEMS.index(item) for item in histories.own_BU[0].tolist()]
        logits[:, columns] = prediction.own_logits_BTU[0]
        return logits

    other = log_of([USERS[0][:changed] + [ITEMS[t::7] for t in range(changed, 6)]])
    other.seconds[changed:] += 10**6
    before, after = logits_of(log_of(USERS[:1])), logits_of(other)
    # Row t holds the logits for basket t + 1.
    torch.testing.assert_close(after[:changed], before[:changed], rtol=1e-5, atol=1e-5)
    assert (after[changed] - before[changed]).abs().max() > 0.1


def test_a_microbatch_with_no_history_has_no_loss(model):
    negatives = NegativeSampler(LOG, power=1.0).draw(4, np.random.default_rng(0))
    losses = model(collate(LOG, []), negatives)
    assert losses.shape == (0,)
    losses.sum().backward()
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_heads_must_divide_the_width():
    with pytest.raises(ValueError, match="3 heads do not divide a width of 8"):
        NextBasketModel(ModelConfig(dim=8, heads=3), seed=0)
