import pytest
import torch

from megatron_dynemb import kernels


@pytest.mark.not_emulated("it takes too long")
@pytest.mark.parametrize("world", [24, 768, 2048])
def test_a_hundred_million_keys_spread_evenly(world):
    sizes = torch.zeros(world, dtype=torch.int64)
    for begin in range(0, 100_000_000, 1_000_000):
        keys = torch.arange(begin, begin + 1_000_000)
        sizes += kernels.shard.owners(keys, world).bincount(minlength=world)
    assert sizes.max() <= 1.05 * sizes.min()


def test_owners_are_ranges_of_splitmix64():
    def owner(key, world):
        x = (key + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return (x ^ x >> 31) * world >> 64

    keys = [0, -1, 1, -(2**63), 2**63 - 1]
    assert kernels.shard.owners(torch.tensor(keys), 999).tolist() == [owner(k, 999) for k in keys]
