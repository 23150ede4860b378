"""Data parallelism over gloo for ranks that share a GPU, which NCCL does not allow."""

from typing import Any

import torch.distributed as dist

from megatron_dynemb import mcore


class DistributedDataParallelOverGloo(mcore.DistributedDataParallel):
    """Gathers the updated parameters one bucket at a time, and never in the background.

    Megatron coalesces the buckets into one all-gather. gloo stages its other collectives through
    host memory, but in that one it would read the GPU's addresses on the CPU.
    """

    def start_param_sync(self, *args: object, **kwargs: object) -> None:
        """Collective over the data-parallel group."""
        for bucket_group in self.bucket_groups:
            self._start_bucket_group_param_sync(bucket_group)

    def _start_bucket_group_param_sync(self, bucket_group: Any, force_sync: bool = True) -> None:
        """The optimizer of megatron-core 0.21 calls this, and not the method above."""
        group = self.intra_dp_cp_group
        for bucket in bucket_group.buckets:
            shards = list(bucket.param_data.detach().chunk(group.size()))
            dist.all_gather(shards, shards[group.rank()].clone(), group)
