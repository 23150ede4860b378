"""`mcore.save` and `mcore.load`: tables are streamed, and Megatron saves the dense part."""

import os
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies import torch as strategies
from megatron.core.optimizer.optimizer import MegatronOptimizer
from megatron.core.utils import unwrap_model
from torch import nn

from megatron_dynemb import files
from megatron_dynemb.checkpoint import training
from megatron_dynemb.checkpoint.loading import Load
from megatron_dynemb.checkpoint.parts import check_size, damaged, opened
from megatron_dynemb.checkpoint.reader import Checkpoint
from megatron_dynemb.checkpoint.saving import save_tables
from megatron_dynemb.comm import job
from megatron_dynemb.errors import TableError
from megatron_dynemb.mcore.sparse_optimizer import groups_of
from megatron_dynemb.nn.model import Model
from megatron_dynemb.records.state_dicts import without_any_table

_DENSE = "megatron"  # the manifest's entry, and the folder beside the tables' files
_READ_BYTES = 4 << 20
_METADATA = {
    # The one form of the distributed optimizer's state that loads in every layout.
    "distrib_optim_sharding_type": "fully_reshardable",
    "chained_optim_avoid_prefix": True,
    "checkpoint_version": 3.1,
}


def save(model: Model, optimizer: Any, path: str | os.PathLike[str], *, extra: Any = None) -> None:
    """`de.save` for a Megatron model, in any parallel layout. Collective over all ranks.

    Args:
        model: All model chunks of this rank, wrapped or not.
        optimizer: None, Megatron's optimizer, or a list that also has its scheduler.
        path: A folder that all ranks reach. Its checkpoint stays until the new one is complete.
        extra: Rank 0's is what `load` returns: tensors, numbers and strings, in lists and dicts.
    """
    label = "mcore.save"
    chain, rest = _split(optimizer)
    tables, _, others = job.begin(label, lambda: training.split_arguments(model, rest, path))

    def write(data: Path) -> dict[str, Any]:
        entries = job.first(label, lambda: training.write_other_states(data, others, extra))
        folder = data / _DENSE
        job.first(label, folder.mkdir)
        state, strategy = _dense_state(model, chain, is_loading=False), _InProcess("torch_dist", 1)
        job.each(label, lambda: dist_checkpointing.save(state, str(folder), strategy))
        names = job.first(label, lambda: sorted(os.listdir(folder)))
        shares = job.gather(label, lambda: {name: _seal(folder / name) for name in _share(names)})
        job.first(label, lambda: files.sync(folder))
        sealed = {name: facts for share in shares for name, facts in share.items()}
        return entries | {_DENSE: {"files": sealed, "optimizer": chain is not None}}

    save_tables(Path(path), tables, groups_of(chain), write)


def load(
    model: Model,
    optimizer: Any,
    path: str | os.PathLike[str],
    *,
    allow_missing: Collection[str] = (),
) -> Any:
    """Restores what `save` saved, in any layout, and returns its `extra`.

    Collective over all ranks. Nothing changes until every file has been verified.

    Args:
        model: All model chunks of this rank, after `get_megatron_optimizer` or `attach`.
        optimizer: As for `save`. If the model has one that is left out here, call its
            `reload_model_params()` afterwards.
        path: A folder that `save` wrote.
        allow_missing: The names of tables that stay as they are if the checkpoint lacks them.
    """
    label = "mcore.load"
    chain, rest = _split(optimizer)
    tables, _, others = job.begin(
        label, lambda: training.split_arguments(model, rest, path, allow_missing)
    )
    checkpoint = training.open_together(path)
    job.each(label, lambda: _verify_dense(checkpoint, chain is not None))
    states, extra = job.each(label, lambda: training.read_other_states(checkpoint, others))
    verified = Load(checkpoint, tables, groups_of(chain), allow_missing).verify()

    wanted = _dense_state(model, chain, is_loading=True)
    dense = dist_checkpointing.load(wanted, str(checkpoint.folder / _DENSE))
    with without_any_table():
        for index, module in enumerate(_modules(model)):
            module.load_state_dict(dense.get(f"model{index}", {}))
        if chain is not None and not chain.is_stub_optimizer:
            chain.load_state_dict(dense.get("optimizer", {}))
    verified.apply()
    # Last, since Megatron's scheduler sets the rates from the groups that were just restored.
    for other, state in zip(others, states, strict=True):
        other.load_state_dict(state)
    return extra


class _InProcess(strategies.TorchDistSaveShardedStrategy):
    """Writes Megatron's files as 0.21 does. 0.16 starts a process, which a killed rank orphans."""

    def save(self, sharded_state_dict: Any, checkpoint_dir: Path) -> None:
        entries, _, _ = strategies._replace_state_dict_keys_with_sharded_keys(
            sharded_state_dict, keep_only_main_replica=True
        )
        planner = strategies.MCoreSavePlanner(
            dedup_replicated_tensors=False, flatten_state_dict=False, flatten_sharded_tensors=False
        )
        state = strategies.mcore_to_pyt_state_dict(entries, False)
        try:
            dcp.save(state, storage_writer=dcp.FileSystemWriter(checkpoint_dir), planner=planner)
        except dcp.CheckpointException as error:
            causes = "; ".join(repr(cause) for cause, _ in error.failures.values())
            raise TableError(f"{str(checkpoint_dir)!r} cannot be written: {causes}") from error


def _split(optimizer: Any) -> tuple[Any, list[Any]]:
    """Megatron's optimizer, and the other objects."""
    items = training.as_list(optimizer)
    chains = [item for item in items if isinstance(item, MegatronOptimizer)]
    if len(chains) > 1:
        raise TableError("a checkpoint holds one Megatron optimizer; pass the chain of them all")
    return next(iter(chains), None), [item for item in items if item not in chains]


def _modules(model: Model) -> list[Any]:
    return unwrap_model([model] if isinstance(model, nn.Module) else list(model))


def _dense_state(model: Model, optimizer: Any, *, is_loading: bool) -> dict[str, Any]:
    _gather_parameters(model, optimizer)
    options = {"metadata": dict(_METADATA)}
    with without_any_table():
        modules = enumerate(_modules(model))
        state = {f"model{i}": module.sharded_state_dict(**options) for i, module in modules}
        if optimizer is not None and not optimizer.is_stub_optimizer:
            state["optimizer"] = optimizer.sharded_state_dict(state, is_loading, **options)
    return state


def _gather_parameters(model: Model, optimizer: Any) -> None:
    """With `overlap_param_gather`, other ranks' updates arrive only in the next forward."""
    given: Any = [model] if isinstance(model, nn.Module) else model
    for chunk in dict.fromkeys([*given, *getattr(optimizer, "model_chunks", ())]):
        if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            chunk.start_param_sync(force_sync=True)


def _share(names: Sequence[str]) -> Sequence[str]:
    world = job.world()
    return names[world.rank :: world.size]


def _checksum(file: Any) -> int:
    checksum = 0
    while data := file.read(_READ_BYTES):
        checksum = zlib.crc32(data, checksum)
    return checksum


def _seal(path: Path) -> dict[str, int]:
    """Opening a file for writing also puts it on the disk."""
    with opened(path, "r+b") as file:
        return {"crc32": _checksum(file), "bytes": file.tell()}


def _verify_dense(checkpoint: Checkpoint, with_optimizer: bool) -> None:
    """Megatron unpickles these files, so it sees none that differs from what was saved."""
    where, entry = f"checkpoint {str(checkpoint.path)!r}", checkpoint.content.get(_DENSE)
    if entry is None:
        advice = "de.load with dense=False loads its tables"
        raise TableError(f"mcore.save did not write {where}; {advice}")
    if with_optimizer and not entry["optimizer"]:
        raise TableError(f"{where} has no optimizer state; load it without the optimizer")
    for name in _share(sorted(entry["files"])):
        path = checkpoint.folder / _DENSE / Path(name).name
        with opened(path, "rb") as file:
            check_size(path, file, entry["files"][name]["bytes"])
            if _checksum(file) != entry["files"][name]["crc32"]:
                raise damaged(path, "is damaged: it does not match its checksum")
