"""Trains a table beside a dense layer in plain torch, on one process or several, on GPUs if any.

python examples/torch_train.py
torchrun --standalone --nproc-per-node 2 examples/torch_train.py
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import megatron_dynemb as de

MICROBATCHES = 4


class Model(nn.Module):
    """Predicts a click from a user's basket and a candidate item."""

    def __init__(self) -> None:
        super().__init__()
        self.items = de.Table("items", dim=16, optimizer=de.RowWiseAdagrad())
        self.basket = de.EmbeddingBag(self.items, mode="mean")
        self.candidate = de.Embedding(self.items)
        self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, basket_BL: Tensor, candidate_B: Tensor) -> Tensor:
        features = torch.cat([self.basket(basket_BL), self.candidate(candidate_B)], dim=1)
        return self.head(features)[:, 0]


def microbatch() -> tuple[Tensor, Tensor, Tensor]:
    """Made-up data: ids are scattered over int64, and every third item gets clicked."""
    items = torch.randint(1000, (64, 6))
    ids = items * 0x2545F4914F6CDD1D
    return ids[:, 1:], ids[:, 0], (items[:, 0] % 3 == 0).float()


def main() -> None:
    gpus = torch.cuda.device_count()
    device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu"
    if gpus:
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():  # NCCL wants a GPU for each rank
        dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank)
    model = Model().to(device)  # moves the table too
    wrapped = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    dense = torch.optim.AdamW(model.parameters(), lr=0.01)
    sparse = de.EmbeddingOptimizer(model, lr=0.05)  # also shards the table over the ranks

    for step in range(1, 61):
        total = 0.0
        for _ in range(MICROBATCHES):
            basket, candidate, clicked = (tensor.to(device) for tensor in microbatch())
            logits = wrapped(basket, candidate)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, clicked) / MICROBATCHES
            loss.backward()  # 1. accumulates on this rank
            total += loss.item()
        de.finalize_embedding_grads(model)  # 2. sends gradients to the keys' owners
        norm = sparse.clip_grad_norm_(1.0, model.parameters())
        for optimizer in (dense, sparse):
            optimizer.step()  # 3. updates
            optimizer.zero_grad()
        if step == 1 or step % 20 == 0:
            rows = model.items.num_rows()  # collective, so every rank calls it
            if rank == 0:
                print(f"step {step}: loss {total:.4f}, gradient norm {norm:.3f}, {rows} rows")

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
