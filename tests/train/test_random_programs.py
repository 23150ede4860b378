"""Any order of operations gives one result, wherever bags are pooled and however they travel."""

import random

import pytest
import torch
import torch.distributed as dist

import megatron_dynemb as de

KEYS = range(-3, 60)


def _make_model(chance, **exchange):
    shardings = [de.RowWise(), de.TableWise(), de.TableWise(rank=0)]
    if dist.get_world_size() == 4:
        shardings += [de.RowWise(group_size=2), de.TableWise(group_size=2)]
    exchange["mode"] = chance.choice(["deferred", "deferred", "immediate"])
    exchange["bucket_bytes"] = chance.choice([None, 0, 100])
    exchange["working_set_bytes"] = chance.choice([None, 300, 3000])
    options = {"optimizer": de.SGD(lr=0.1), "eviction": de.LFU(), "capacity": 1000}
    tables = [
        de.Table(
            f"t{i}",
            chance.choice([1, 5, 16]),
            sharding=chance.choice(shardings),
            missing=chance.choice(["zeros", "initial"]),
            exchange=de.Exchange(**exchange),
            **options,
        )
        for i in range(3)
    ]
    tables[1].requires_grad_(chance.random() < 0.7)
    modes = ["sum", "mean"] + ["max"] * (chance.random() < 0.3)
    bags = {
        f"f{i}": de.EmbeddingBag(
            tables[i % 3], mode=chance.choice(modes), padding_idx=chance.choice([None, 0])
        )
        for i in range(5)
    }
    return de.EmbeddingCollection(bags), tables


class _Program:
    """Ranks agree on what they do next, and differ in their inputs."""

    def __init__(self, seed, **exchange):
        self.shared, self.own = random.Random(seed), random.Random(10 * seed + dist.get_rank())
        torch.manual_seed(10 * seed + dist.get_rank())
        self.model, self.tables = _make_model(self.shared, **exchange)
        self.optimizer, self.seen, self.losses = de.EmbeddingOptimizer(self.model), [], []

    def features(self):
        own, longest = self.own, self.own.choice([3, 90, 90])

        def bags():
            lengths = [own.randrange(longest) for _ in range(own.randrange(4))]
            keys = torch.tensor(own.choices(KEYS, k=sum(lengths)), dtype=torch.int64)
            return de.Jagged(keys, torch.tensor([0, *lengths]).cumsum(0))

        return {name: bags() for name in self.model}

    def forward(self):
        outputs = self.model(self.features(), count={"f0": self.shared.random() < 0.6}).values()
        self.seen += [output.detach() for output in outputs]
        self.losses.append(sum((output * torch.randn(output.shape)).sum() for output in outputs))

    def backward(self):
        if self.losses:
            self.losses[0].backward(retain_graph=True)
            del self.losses[: self.shared.random() < 0.7]

    def clip(self):
        self.seen.append(self.optimizer.clip_grad_norm_(0.5))

    def evaluate(self):
        with torch.inference_mode():
            self.seen += [output.clone() for output in self.model.eval()(self.features()).values()]
        self.model.train()

    def join(self):
        with de.join(self.model), torch.no_grad():
            for _ in range(self.own.randrange(3)):
                self.seen += self.model(self.features()).values()

    def prefetch(self):
        self.model.prefetch(self.features(), next_step=self.shared.random() < 0.5)


def _run(seed, **exchange):
    program = p = _Program(seed, **exchange)
    actions = [p.forward, p.backward] * 4 + [p.clip, p.evaluate, p.join, p.prefetch]
    for _ in range(3):
        for action in program.shared.choices([*actions, program.optimizer.zero_grad], k=7):
            action()
        while program.losses:
            program.backward()
        program.optimizer.step()
    keys = torch.tensor(KEYS)
    return program.seen, [(t.contains(keys), t.scores(keys), t.read(keys)) for t in program.tables]


@pytest.mark.parametrize("seed", range(10))
def test_pooling_and_shared_memory_give_what_fetching_over_gloo_does(ranks, seed):
    pool = ranks(4 if seed % 5 == 0 else 2)
    fetched = pool.run(_run, seed, pooling="rows")
    for pooling, shared_memory in ("owner", True), ("auto", seed % 2 == 0):
        pooled = pool.run(_run, seed, pooling=pooling, shared_memory=shared_memory)
        torch.testing.assert_close(pooled, fetched, rtol=1e-4, atol=1e-4)
    assert any(stored.any() for stored, _, _ in fetched[0][1])
