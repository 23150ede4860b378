"""Data parallelism over gloo for ranks that share a GPU, which NCCL does not allow."""

import torch.distributed as dist

from megatron_dynemb import mcore


class DistributedDataParallelOverGloo(mcore.DistributedDataParallel):
    """Gathers the updated parameters one bucket at a time, and never in the background.

    Megatron coalesces the buckets into one all-gather. gloo stages its other collectives through
    host memory, but in that one it would read the GPU's addresses on the CPU.
    """

    def start_param_sync(self, *args: object, **kwargs: object) -> None:
        """Collective over the data-parallel group."""
        group = self.intra_dp_cp_group
        for buffer in self.buffers:
            for bucket in buffer.buckets:
                shards = list(bucket.param_data.detach().chunk(group.size()))
                dist.all_gather(shards, shards[group.rank()].clone(), group)
