from tests.mcore.conftest import megatron, megatron_pools
from tests.recipes.conftest import train

__all__ = ["megatron", "megatron_pools", "train"]
