"""The tables' own process groups follow the job's settings."""

from datetime import timedelta

import pytest
import torch.distributed as dist

from megatron_dynemb.comm.process_groups import copy_nccl_options


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")
def test_nccl_options_are_copied_and_not_shared():
    theirs = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    theirs._timeout, theirs.group_name = timedelta(seconds=77), "theirs"
    settings = {"cga_cluster_size": 2, "max_ctas": 24, "min_ctas": 3, "net_name": "IB"}
    for name, value in settings.items():
        setattr(theirs.config, name, value)
    ours = copy_nccl_options(theirs)
    assert {name: getattr(ours.config, name) for name in settings} == settings
    assert ours.is_high_priority_stream
    assert (ours._timeout, ours.group_name) == (timedelta(seconds=77), "")
    copy_nccl_options(dist.ProcessGroupNCCL.Options())  # where nothing is set
