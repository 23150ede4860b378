"""Megatron makes room before the dense step. The tables' own step then need not do it again."""

from unittest import mock

import pytest
import torch

import megatron_dynemb as de
from megatron_dynemb import kernels
from megatron_dynemb.train import update
from tests.probes import first_column, zero_table


@pytest.mark.parametrize(("later_keys", "counts"), [(0, 1), (5000, 2)])
def test_keys_are_counted_again_only_after_more_gradient(later_keys, counts):
    table, embedding, optimizer = zero_table()
    embedding(torch.arange(3)).sum().backward()
    de.finalize_embedding_grads(embedding)
    with mock.patch.object(kernels.step, "count_keys", wraps=kernels.step.count_keys) as counting:
        update.reserve([table._sharded])
        if later_keys:
            embedding(torch.arange(later_keys) + 3).sum().backward()
        optimizer.step()
    assert counting.call_count == counts
    assert table.num_rows() == 3 + later_keys
    assert first_column(table, 0, 2 + later_keys) == [-1, -1]
