"""What a run saves beside its model and optimizer, so that it goes on with the same bits."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_dynemb.checkpoint.reader import Checkpoint, holds_tables
from megatron_dynemb.checkpoint.trees import read_tree
from megatron_dynemb.errors import TableError
from megatron_dynemb.recipes.config import TrainConfig

_MAY_CHANGE = ("microbatches", "top_k", "checkpoint", "save_interval")


def saved_step(config: TrainConfig) -> int:
    """The step after which the run's checkpoint was saved, or 0. Raises if it is another run's."""
    if config.checkpoint is None or not holds_tables(Path(config.checkpoint)):
        return 0
    progress = read_tree(Checkpoint(config.checkpoint), "extra")
    if not isinstance(progress, dict) or progress.keys() != {"step", "settings", "random"}:
        raise TableError(f"checkpoint {config.checkpoint!r} is not one of dynemb train")
    for name, value in _settings(config).items():
        if (then := progress["settings"].get(name)) != value:
            raise TableError(
                f"checkpoint {config.checkpoint!r} is of a run with {name}={then}, not {value}; "
                "resume with the same settings, or name another folder"
            )
    return progress["step"]


def progress_after(step: int, config: TrainConfig) -> dict[str, Any]:
    """Collective over all ranks, since each draws its own dropout."""
    own = torch.get_rng_state()
    states = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(states, own)
    return {"step": step, "settings": _settings(config), "random": states}


def restore_random_state(progress: dict[str, Any], config: TrainConfig) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if len(progress["random"]) == ranks:
        torch.set_rng_state(progress["random"][rank])
    else:
        torch.manual_seed(config.seed + 1 + rank + progress["step"] * config.batch_size)


def _settings(config: TrainConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name not in _MAY_CHANGE}
