"""Steps of many tables with each policy, for the tests that count what a step costs."""

import torch

import megatron_dynemb as de
from megatron_dynemb.train import update
from tests.workload import rank_and_world

FULL = {"capacity": 60, "admission": de.MinFrequency(2, counters=80)}
KINDS = {
    "plain": {},
    "column-wise": {"sharding": de.ColumnWise(), "optimizer": de.RowWiseAdagrad()},
    "tiers": {"storage": de.Storage(device_bytes=400)},
    "full": FULL,
    "full, expiring": {**FULL, "eviction": de.TTL(2)},
    "full, column-wise": {**FULL, "sharding": de.ColumnWise(), "optimizer": de.RowWiseAdagrad()},
    "averaging": {**FULL, "sharding": de.Replicated(sync=de.Average())},
    "averaging later": {"sharding": de.Replicated(sync=de.Average(asynchronous=True))},
}


class Run:
    """Each step brings every table 100 keys of a moving window, half of them twice."""

    def __init__(self, kind, count, device="cpu"):
        self.tables = [de.Table(f"t{t:02}", 4, **KINDS[kind]) for t in range(count)]
        modules = {table.name: de.Embedding(table) for table in self.tables}
        self.collection = de.EmbeddingCollection(modules).to(device)
        self.optimizer = de.EmbeddingOptimizer(self.collection)
        self.device, self.steps = device, 0

    def reserve(self, rows):
        """Has the shards grow now, and not in a step."""
        for table in self.tables:
            for shard in (table._sharded.shard, table._sharded.admission_counts):
                if shard is not None:
                    shard.reserve(rows)

    def backward(self):
        rank, world = rank_and_world()
        window = torch.arange(100, device="cpu") + 70 * self.steps
        keys = torch.cat([window, window[::2]])[rank::world].to(self.device)
        outputs = [*self.collection({table.name: keys for table in self.tables}).values()]
        torch.autograd.backward(outputs, [torch.ones_like(outputs[0])] * len(outputs))
        de.finalize_embedding_grads(self.collection)
        self.steps += 1

    def update(self):
        """As under Megatron, memory is reserved in a call of its own."""
        update.reserve([table._sharded for table in self.tables])
        self.optimizer.step()

    def step(self):
        self.backward()
        self.optimizer.clip_grad_norm_(1.0)
        self.update()
