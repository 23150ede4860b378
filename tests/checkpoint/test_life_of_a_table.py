"""Any order of lookups, steps, skips, evictions, saves and loads agrees with a plain dict."""

import copy
import tempfile

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import megatron_dynemb as de
from tests.dict_table import DictTable
from tests.probes import ids

KEYS = [-(2**63), *range(-4, 8), 2**63 - 1]
some_keys = st.lists(st.sampled_from(KEYS), max_size=8)
policies = st.fixed_dictionaries(
    {
        "capacity": st.none() | st.integers(1, 8),
        "eviction": st.sampled_from([de.LRU(), de.LFU(), de.TTL(3), de.CustomScore()]),
        "admission": st.sampled_from([None, de.MinFrequency(2), de.MinFrequency(3, counters=2)]),
    }
)


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.saved, self.has_gradient = tempfile.TemporaryDirectory(), None, False

    def teardown(self):
        self.folder.cleanup()

    @initialize(policy=policies)
    def start(self, policy):
        self.policy, self.model = policy, DictTable(**policy)
        self.restart()

    def restart(self):
        options = {"init": de.Constant(), "optimizer": de.Adagrad(lr=1), **self.policy}
        self.table = de.Table("t", 1, **options)
        self.embedding = de.Embedding(self.table)
        self.optimizer = de.EmbeddingOptimizer(self.embedding)

    def weights(self, keys):
        return pytest.approx(
            [self.model.rows[k].weight if k in self.model.rows else 0 for k in keys], abs=1e-5
        )

    @rule(
        keys=some_keys, count=st.booleans(), score=st.integers(-5, 5), then=st.sampled_from("-sk")
    )
    def train(self, keys, count, score, then):
        """Then goes on accumulating, steps, or skips."""
        scored = count and isinstance(self.policy["eviction"], de.CustomScore)
        scores = [score + i % 2 for i in range(len(keys))] if scored else None
        output = self.embedding(ids(*keys), count=count, scores=ids(*scores) if scored else None)
        assert output[:, 0].tolist() == self.weights(keys)
        output.sum().backward()
        self.model.backward(keys, count, scores)
        self.has_gradient = then == "-"
        if then == "s":
            self.optimizer.step()
            self.model.step()
        elif then == "k":
            self.optimizer.zero_grad()
            self.model.skip()

    @rule()
    def step(self):
        self.optimizer.step()
        self.model.step()
        self.has_gradient = False

    @precondition(lambda self: not self.has_gradient)
    @rule(written=some_keys, erased=some_keys)
    def change(self, written, erased):
        self.table.write(ids(*written), torch.ones(len(written), 1))
        self.model.write(written, 1.0)
        self.table.erase(ids(*erased))
        self.model.erase(erased)

    @precondition(lambda self: not self.has_gradient)
    @rule()
    def save(self):
        de.save(self.embedding, self.optimizer, self.folder.name)
        self.saved = copy.deepcopy(self.model)

    @precondition(lambda self: self.saved is not None and not self.has_gradient)
    @rule(in_a_new_process=st.booleans())
    def load(self, in_a_new_process):
        if in_a_new_process:
            self.restart()
        de.load(self.embedding, self.optimizer, self.folder.name)
        self.model = copy.deepcopy(self.saved)

    @invariant()
    def agrees(self):
        rows, stats = self.model.rows, self.table.stats()
        with torch.no_grad():
            assert self.embedding(ids(*KEYS))[:, 0].tolist() == self.weights(KEYS)
        assert self.table.contains(ids(*KEYS)).tolist() == [key in rows for key in KEYS]
        assert self.table.scores(ids(*rows)).tolist() == [row.score for row in rows.values()]
        assert {name: getattr(stats, name) for name in self.model.stats} == self.model.stats


TestLife = Life.TestCase
TestLife.settings = settings(max_examples=40, stateful_step_count=40)
