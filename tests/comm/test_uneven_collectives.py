import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import megatron_dynemb as de
from tests.probes import error_of, traffic

# Each tensor's rows on each rank, its other dimensions and its type.
TENSORS = [
    ((2, 0, 5), (3,), torch.float32),
    ((0, 0, 0), (2,), torch.float32),
    ((1, 4, 1), (2, 2), torch.bfloat16),
    ((3, 1, 0), (), torch.float32),
]


def blocks(rank, whole=False, seed=0):
    generator = torch.Generator().manual_seed(10 * seed + rank)
    sizes = (
        ((sum(rows) if whole else rows[rank], *shape), dtype) for rows, shape, dtype in TENSORS
    )
    return [torch.randint(-9, 9, size, generator=generator).to(dtype) for size, dtype in sizes]


def gathered(seed):
    return [
        torch.cat(parts) / 2
        for parts in zip(*(blocks(r, False, seed) for r in range(3)), strict=True)
    ]


def scattered(rank, seed):
    sums = map(sum, zip(*(blocks(r, True, seed) for r in range(3)), strict=True))
    return [total.split(rows)[rank] / 2 for total, (rows, _, _) in zip(sums, TENSORS, strict=True)]


def _forward_and_backward(gathers, bucket_bytes):
    rank, options = dist.get_rank(), {"scale": 0.5, "bucket_bytes": bucket_bytes}
    inputs = [tensor.requires_grad_() for tensor in blocks(rank, not gathers)]
    with traffic() as calls:
        if gathers:
            outputs = de.all_gather_v(inputs, **options)
        else:
            outputs = de.reduce_scatter_v(inputs, [rows[rank] for rows, _, _ in TENSORS], **options)
    torch.autograd.backward(outputs, blocks(rank, gathers, seed=1))
    handshake, row_counts, *transfers = calls
    assert (handshake.kind, row_counts.sent_bytes) == ("handshake", 3 * 8 * len(inputs))
    messages = [call.sent_bytes for call in transfers]
    assert sum(messages) == sum(tensor.nbytes for tensor in inputs) * (3 if gathers else 1)
    return (
        [output.detach() for output in outputs],
        [tensor.grad for tensor in inputs],
        len(messages),
    )


@pytest.mark.parametrize(("bucket_bytes", "messages"), [(None, 2), (90, 3), (0, 4)])
@pytest.mark.parametrize("gathers", [True, False])
def test_each_is_the_others_backward_and_nothing_is_padded(ranks, gathers, bucket_bytes, messages):
    for rank, result in enumerate(ranks(3).run(_forward_and_backward, gathers, bucket_bytes)):
        expected = (
            (gathered(0), scattered(rank, 1)) if gathers else (scattered(rank, 0), gathered(1))
        )
        assert_close(result, (*expected, messages), rtol=0, atol=0)


def _in_a_subgroup():
    group = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        return de.all_gather_v([torch.arange(dist.get_rank() + 1)], group)[0].tolist()


def test_integers_in_a_subgroup_and_without_any_group(ranks):
    assert ranks(3).run(_in_a_subgroup) == [[0, 0, 1, 2], None, [0, 0, 1, 2]]
    assert de.reduce_scatter_v([torch.ones(2)], [2], scale=3)[0].tolist() == [3, 3]


def _mistake(name):
    odd = dist.get_rank()
    calls = {
        "ranks disagree": lambda: de.all_gather_v([torch.ones(1, 2 + odd)]),
        "a list of tensors": lambda: de.all_gather_v(torch.ones(1) if odd else [torch.ones(1)]),
        "has 3 rows, but ranks take [1, 1]": lambda: de.reduce_scatter_v([torch.ones(3)], [1]),
        "each of rows must be": lambda: de.reduce_scatter_v([torch.ones(3)], [3 - 4 * odd]),
    }
    return error_of(calls[name])


@pytest.mark.parametrize(
    "name",
    [
        "ranks disagree",
        "a list of tensors",
        "has 3 rows, but ranks take [1, 1]",
        "each of rows must be",
    ],
)
def test_a_mistake_raises_on_every_rank(ranks, name):
    for message in ranks(2).run(_mistake, name):
        assert name in message
