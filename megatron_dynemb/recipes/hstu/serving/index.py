"""The vectors of the items that can be recommended, in one matrix.

Shapes: N items, Q queries, D the width, C categories.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

import megatron_dynemb as de
from megatron_dynemb.layers.softmax_head import SoftmaxHead
from megatron_dynemb.recipes.arrays import Ints, find, owners_of
from megatron_dynemb.recipes.logs import Catalog

_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class ItemIndex:
    """The keys ascend. A logit is the product of a vector with a scaled query."""

    keys_N: Ints
    vectors_ND: Tensor

    @classmethod
    def of(cls, head: SoftmaxHead) -> "ItemIndex":
        stored = [keys.numpy() for keys, _ in head.table.local_rows()]
        keys_N = np.sort(np.concatenate([np.zeros(0, np.int64), *stored]))
        return cls(keys_N, head.scale_rows(head.table.read(torch.from_numpy(keys_N)).float()))

    def only(self, is_kept_N: NDArray[np.bool_]) -> "ItemIndex":
        if is_kept_N.all():
            return self
        return ItemIndex(self.keys_N[is_kept_N], self.vectors_ND[torch.from_numpy(is_kept_N)])

    def joined(self, other: "ItemIndex") -> "ItemIndex":
        """A key that both have keeps this one's vector."""
        if not len(other.keys_N):
            return self
        keys_N, firsts_N = np.unique(np.r_[self.keys_N, other.keys_N], return_index=True)
        return ItemIndex(keys_N, torch.cat([self.vectors_ND, other.vectors_ND])[firsts_N])

    def by_categories(self, catalog: Catalog, keys: Ints) -> "ItemIndex":
        """Gives each of these ascending keys the mean of its categories' centres.

        A centre is the mean of the category's vectors here, so a new item scores as its average
        item does. An item is left out if none of its categories has a centre.
        """
        categories, size = catalog.categories, len(catalog.categories.keys)
        if not len(keys):
            return ItemIndex(keys, self.vectors_ND[:0])
        members, offsets = catalog.categories_of(self.keys_N)
        pairs = categories.rows(members), owners_of(np.diff(offsets))
        centres_CD, has_centre_C = _means(*pairs, self.vectors_ND, size)
        theirs, offsets = catalog.categories_of(keys)
        owners, rows = owners_of(np.diff(offsets)), categories.rows(theirs)
        known = has_centre_C[rows]
        vectors, has_vector = _means(owners[known], rows[known], centres_CD, len(keys))
        return ItemIndex(keys, vectors).only(has_vector)

    def search(self, queries_QD: Tensor, k: int, exclude: de.Jagged) -> de.TopK:
        """Returns up to `k` columns, best first. A place that no item fills scores `-inf`."""
        rows = owners_of(exclude.offsets.diff().numpy())
        columns = find(self.keys_N, exclude.values.numpy())
        scores_QK, places_QK = queries_QD[:, :0], queries_QD[:, :0].long()
        size = max(_SCORES_AT_ONCE // len(queries_QD), k)
        for start in range(0, len(self.keys_N), size):
            scores_QN = queries_QD @ self.vectors_ND[start : start + size].T
            is_here = (start <= columns) & (columns < start + size)
            scores_QN[rows[is_here], columns[is_here] - start] = -torch.inf
            best, places = scores_QN.topk(min(k, scores_QN.shape[1]))
            both, places = (
                torch.cat([scores_QK, best], 1),
                torch.cat([places_QK, places + start], 1),
            )
            scores_QK, order = both.topk(min(k, both.shape[1]))
            places_QK = places.gather(1, order)
        return de.TopK(torch.from_numpy(self.keys_N[places_QK.numpy()]), scores_QK)


def _means(
    groups: Ints, rows: Ints, vectors: Tensor, count: int
) -> tuple[Tensor, NDArray[np.bool_]]:
    """Returns the mean of each group's rows of `vectors`, and which groups have any."""
    sizes, order = np.bincount(groups, minlength=count), groups.argsort(kind="stable")
    if not len(rows):
        return vectors.new_zeros(count, vectors.shape[1]), sizes > 0
    starts = torch.from_numpy(np.cumsum(sizes) - sizes)
    return F.embedding_bag(torch.from_numpy(rows[order]), vectors, starts), sizes > 0
