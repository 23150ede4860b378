"""Co-visitation against the same counts in dictionaries."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from megatron_dynemb.recipes import prefixes
from megatron_dynemb.recipes.hstu.evaluation import covisitation
from tests.recipes.logs import log_of


def plain_votes(histories, neighbours, new):
    counts, pairs = Counter(item for each in histories for item in each), defaultdict(Counter)
    for history in histories:
        for place, a in enumerate(history):
            for distance, b in enumerate(history[place + 1 : place + 11], 1):
                pairs[a][b] += distance**-0.5
                pairs[b][a] += distance**-0.5 / 2

    def best(values, count):
        return dict(sorted(values.items(), key=lambda x: (-np.float32(x[1]), x[0]))[:count])

    for a, sums in pairs.items():
        scaled = {b: value / (counts[a] ** 0.5 * counts[b] ** 0.25) for b, value in sums.items()}
        pairs[a] = best(scaled, neighbours)
    for history in histories:
        votes = Counter()
        for age, a in enumerate(history[:-11:-1]):
            votes.update({b: 0.8**age * value for b, value in pairs[a].items()})
        yield best({b: value for b, value in votes.items() if not (new and b in history)}, 8)


@pytest.mark.parametrize("new", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_votes_are_those_of_the_plain_counts_in_blocks_of_any_size(seed, new, monkeypatch):
    rng = random.Random(seed)
    items = [rng.randrange(-(2**63), 2**63) for _ in range(1 + 10 * seed)]
    histories = [rng.choices(items, k=rng.choice([1, 2, 5, 25])) for _ in range(1 + 6 * seed)]
    monkeypatch.setattr(covisitation, "NEIGHBOURS", 6)
    monkeypatch.setattr(covisitation, "_EVENTS_AT_ONCE", 1 + 7 * seed)
    monkeypatch.setattr(covisitation, "_USERS_AT_ONCE", 4)
    monkeypatch.setattr(prefixes, "_BASKETS_AT_ONCE", 1 + 9 * seed)
    longer = [[[item] for item in [*each, items[0]]] for each in histories]
    history = prefixes.Prefixes.whole(log_of(longer)).without_last()
    counted = covisitation.CoVisitation.count(history, np.unique(items))
    votes = counted.votes(history, np.arange(len(histories)), 8, new=new)
    for user, expected in enumerate(plain_votes(histories, 6, new)):
        found = votes.of(np.array([user]))
        assert found.items.tolist() == [*expected] == votes.lists(8)[user].tolist()
        assert found.votes.tolist() == pytest.approx([*expected.values()], rel=1e-5)
        assert found.first(2).items.tolist() == [*expected][:2]
