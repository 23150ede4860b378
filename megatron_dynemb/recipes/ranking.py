"""Recommend by ranking every item of the training data.

Shapes: B users, U own items, V all items, D model width.
"""

import numpy as np
import torch
import torch.distributed as dist

from megatron_dynemb.recipes.baskets import Baskets, Ints
from megatron_dynemb.recipes.batches import collate
from megatron_dynemb.recipes.next_basket import NextBasketModel

_USERS_PER_BATCH = 32


@torch.no_grad()
def recommend(model: NextBasketModel, history: Baskets, users: Ints, k: int) -> list[Ints]:
    """The `k` best items for the basket after each user's history, best first.

    Collective over all ranks, which pass the same arguments, share the work and get every list.
    It leaves the model in evaluation mode.
    """
    model.eval()
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    items_V = torch.from_numpy(np.unique(history.items))
    rows_VD = model.items.read(items_V)
    windows = [history.of_user(user)[-model.config.max_baskets :] for user in users]
    by_length = sorted(range(len(users)), key=lambda i: len(windows[i]))
    best = torch.zeros(len(users), min(k, len(items_V)), dtype=torch.int64)

    # Lookups are collective, so a rank whose share of the last batch is empty still takes part.
    for start in range(0, len(users), _USERS_PER_BATCH * ranks):
        share = by_length[start + rank : start + _USERS_PER_BATCH * ranks : ranks]
        histories = collate(history, [windows[i] for i in share])
        prediction, _ = model.predict(histories, items_V[:0])
        last = (torch.arange(len(share)), histories.lengths_B - 1)
        logits_BV = prediction.query_BTD[last] @ rows_VD.T
        b, u = histories.is_own_BU.nonzero(as_tuple=True)
        columns = torch.searchsorted(items_V, histories.own_BU[b, u])
        logits_BV[b, columns] = prediction.own_logits_BTU[last][b, u]
        best[share] = items_V[logits_BV.topk(best.shape[1]).indices]

    if ranks > 1:
        dist.all_reduce(best)  # Each list is zeros on every rank but the one that made it.
    return list(best.numpy())
