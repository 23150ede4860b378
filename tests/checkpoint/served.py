"""A small model that is trained, exported and served."""

import torch
from torch import nn

import megatron_dynemb as de
from tests.oracle import merge_rows, stored_rows
from tests.workload import rank_and_world

EDGE_KEYS = [0, -1, -(2**63), 2**63 - 1]
TAGS = "../ta/gs é"


class Model(nn.Module):
    """`options` are those of the table "items"."""

    def __init__(self, **options):
        super().__init__()
        self.items = de.Table("items", 4, **{"init": de.Normal(std=1.0), "seed": 3, **options})
        self.tags = de.Table(TAGS, 3, init=de.Uniform(low=-1, high=1))
        self.history = de.Embedding(self.items)
        self.basket = de.EmbeddingBag(self.items, mode="mean")
        self.tag = de.Embedding(self.tags)

    def forward(self, ids):
        return torch.cat([self.history(ids), self.basket(ids[:, None]), self.tag(ids % 7)], 1)


def start(**options):
    model = Model(**options)
    return model, de.EmbeddingOptimizer(model, lr=0.1)


def step(model, optimizer, keys):
    rank, world = rank_and_world()
    model(torch.tensor([*keys])[rank::world]).sin().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def rows_of(model):
    return {table.name: stored_rows(table) for table in (model.items, model.tags)}


def merged(ranks_rows):
    return {name: merge_rows([rows[name] for rows in ranks_rows]) for name in ranks_rows[0]}


def serve(*exports, **options):
    model = Model(**options).eval()
    for path in exports:
        de.load_export(model, path)
    return model


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
