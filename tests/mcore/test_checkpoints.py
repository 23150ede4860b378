"""Tables go through stock `dist_checkpointing` and through `mcore.save`, into any layout."""

import copy
import functools
import multiprocessing
import subprocess

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import fully_parallel
from megatron.core.dist_checkpointing.strategies import torch as torch_strategies
from megatron.core.transformer.utils import sharded_state_dict_default

import megatron_dynemb as de
from megatron_dynemb import mcore
from megatron_dynemb.checkpoint import Checkpoint
from tests.checkpoint.scenario import ODD_NAME, merged, snapshot, without_optimizer
from tests.mcore.cases import ITEMS, STEPS, Case, Feature, each
from tests.mcore.job import Job, error_of
from tests.mcore.model import Chunk

TAGS = Feature(ODD_NAME, 2, bag=True)
TIED = ITEMS, Feature("items", 3), TAGS
BOUNDS = {"capacity": 150, "eviction": de.LFU(), "admission": de.MinFrequency(2)}
TABLES = {"items": BOUNDS, ODD_NAME: {"optimizer": de.SGD(lr=2.0)}}
PLAIN = {"use_distributed_optimizer": False}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}
METADATA = {"distrib_optim_sharding_type": "fully_reshardable", "chained_optim_avoid_prefix": True}
needs_async_save = pytest.mark.skipif(
    not getattr(torch_strategies, "HAVE_NVRX", True),
    reason="this megatron-core saves asynchronously only with nvidia-resiliency-ext",
)


def case_of(**options):
    return Case(**{"features": TIED, "tables": TABLES, "ddp": PLAIN, **options})


@functools.cache
def end_with_this_rank(pid):
    """Megatron 0.16 saves through a manager process, which would outlive a rank that is killed."""
    return subprocess.Popen(["sh", "-c", f"read line; kill {pid}"], stdin=subprocess.PIPE)


class NamedChunk(Chunk):
    """Names its dense weights by their place in the whole model, as Megatron's own models do."""

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = {}
        for local, layer in enumerate(self.layers):
            for name, child in layer.named_children():
                at = f"{prefix}layers.{local}.{name}."
                entries = sharded_state_dict_default(child, at, sharded_offsets, metadata)
                for entry in entries.values():
                    entry.key = entry.key.replace(f"layers.{local}.", f"layers.{layer.index}.")
                state |= entries
        return state


class Saving(Job):
    chunk_class = NamedChunk

    def run(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def skip(self, steps):
        for step in range(steps):
            self.steps.append(None)
            for iterator in self.iterators:
                for _ in range(self.case.microbatches_in(step)):
                    next(iterator)
        return self

    def sharded(self, optimizer=True, is_loading=False):
        options = {"metadata": dict(METADATA)}
        state = {f"model{i}": m.sharded_state_dict(**options) for i, m in enumerate(self.modules)}
        if optimizer:
            state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading, **options)
            state["scheduler"] = self.scheduler.state_dict()
        return state

    def save(self, route, path):
        if route == "streaming":
            return mcore.save(self.chunks, [self.optimizer, self.scheduler], path, extra=[7])
        path.mkdir(exist_ok=True)
        strategy = torch_strategies.TorchDistSaveShardedStrategy("torch_dist", 1)
        if route == "fully_parallel":
            group = parallel_state.get_data_parallel_group()
            strategy = fully_parallel.FullyParallelSaveStrategyWrapper(strategy, group)
        options = {"async_sharded_save": route == "async"}
        try:
            return dist_checkpointing.save(self.sharded(), str(path), strategy, **options)
        finally:
            for child in multiprocessing.active_children():
                end_with_this_rank(child.pid)

    def load(self, route, path, optimizer=True, **options):
        if route == "streaming":
            trainers = [self.optimizer, self.scheduler] if optimizer else None
            assert mcore.load(self.chunks, trainers, path, **options) == [7]
            return self
        strategy = torch_strategies.TorchDistLoadShardedStrategy()
        if route == "fully_parallel":
            group = parallel_state.get_data_parallel_group()
            strategy = fully_parallel.FullyParallelLoadStrategyWrapper(
                strategy, group, exchange_algo="gather_object"
            )
        state = dist_checkpointing.load(
            self.sharded(optimizer, True), str(path), strategy, **options
        )
        for index, chunk in enumerate(self.chunks):
            chunk.load_state_dict(state[f"model{index}"], strict="strict" not in options)
        if optimizer:
            self.optimizer.load_state_dict(state["optimizer"])
            self.scheduler.load_state_dict(state["scheduler"])
        return self

    def snapshot(self):
        weights = {name: w.tolist() for name, (w, _) in self.result().weights.items()}
        return self.groups.pp.rank(), snapshot(torch.nn.ModuleList(self.modules)), weights


def tables_of(snapshots):
    """The job's tables. Stages that share one must agree."""
    whole = {}
    for stage in {stage for stage, _, _ in snapshots}:
        for key, value in merged([found for at, found, _ in snapshots if at == stage]).items():
            assert whole.setdefault(key, value) == value, key
    return whole


def everything(snapshots):
    return tables_of(snapshots), [weights for _, _, weights in snapshots]


def stop_and_resume(case, route, path):
    job = Saving(case).run(2)
    request = job.save(route, path)
    if route == "async":
        from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

        queue = AsyncCallsQueue()
        queue.schedule_async_request(request)
    unbroken = job.run(STEPS - 2).snapshot()  # an asynchronous save must not see these steps
    if route == "async":
        queue.maybe_finalize_async_calls(blocking=True)
    return unbroken, Saving(case).load(route, path).skip(2).run(STEPS - 2).snapshot()


@pytest.mark.parametrize(
    ("route", "case"),
    [
        ("stock", case_of(dp=2, ddp={})),
        ("stock", case_of(tp=2, dtype=torch.bfloat16)),
        ("stock", case_of(dp=2, ep=2)),
        ("stock", case_of(pp=2, dense_layers=(0, 1))),
        pytest.param("async", case_of(pp=2, chunks=2), marks=needs_async_save),
        ("fully_parallel", case_of(dp=2)),
        ("streaming", case_of(dp=2, ddp={}, dtype=torch.bfloat16)),
        ("streaming", case_of(dp=2, ddp=OVERLAP, dtype=torch.bfloat16)),
        ("streaming", case_of(pp=2, chunks=2)),
        ("streaming", case_of(pp=2, features=(ITEMS,), dense_layers=(0, 1))),
    ],
)
def test_resuming_gives_the_bits_of_the_run_that_never_stopped(megatron, tmp_path, route, case):
    unbroken, resumed = zip(*megatron(2).run(stop_and_resume, case, route, tmp_path), strict=True)
    assert everything(resumed) == everything(unbroken)


def save(case, route, path):
    job = Saving(case).run(2)
    job.save(route, path)
    return job.snapshot()


def convert(case, route, source, target=None, optimizer=True):
    job = Saving(case).load(route, source, optimizer)
    if target is not None:
        job.save(route, target)
    return job.snapshot()


@pytest.mark.parametrize("route", ["stock", "streaming"])
def test_any_layout_loads_any_other(megatron, tmp_path, route):
    source = tmp_path / "0"
    saved = tables_of(megatron(2).run(save, case_of(tp=2), route, source))
    assert len(saved["items", "rows"]) == 150 and saved["items", "candidates"]
    if route == "streaming":
        assert Checkpoint(source).table("items").rows == 150
    for index, case in enumerate([case_of(dp=3), case_of(pp=2, chunks=2), case_of()], start=1):
        target = tmp_path / str(index)
        assert tables_of(megatron(case.ranks).run(convert, case, route, source, target)) == saved
        source = target
    alone = tables_of(megatron(2).run(convert, case_of(dp=2), route, source, optimizer=False))
    assert without_optimizer(alone) == without_optimizer(saved)
    assert not any(any(record["state"]) for record in alone["items", "rows"])


def gain_a_table(route, path):
    dense = Saving(case_of(dp=2, features=())).run(0)
    dense.steps.append(None)
    for weight, _ in dense.weights.values():
        weight.data += 1
        weight.main_grad.fill_(1.0)
    dense.optimizer.step()
    dense.save(route, path)
    job = Saving(case_of(dp=2, features=(ITEMS,)))
    # Megatron drops what the checkpoint lacks, and the chunks are loaded with strict=False.
    lenient = {} if route == "streaming" else {"strict": "log_unexpected"}
    message = error_of(lambda: job.load(route, path, **lenient))
    if route == "streaming":
        job.load(route, path, allow_missing=["items"])
    else:
        with de.without_tables("items"):
            job.load(route, path)
    assert job.snapshot()[2] == dense.snapshot()[2]
    return message, job.run(1).tables["items"].num_rows()


@pytest.mark.parametrize("route", ["stock", "streaming"])
def test_a_dense_checkpoint_loads_only_if_the_new_table_is_allowed(megatron, tmp_path, route):
    for message, rows in megatron(2).run(gain_a_table, route, tmp_path):
        assert "table 'items': it is not in" in message
        assert rows > 0


def load_damaged(route, path):
    """Flips a bit of a row, or with `mcore.save` of a dense weight, in the files."""
    job = Saving(case_of(dp=2)).run(2)
    job.save(route, path)
    if dist.get_rank() == 1:
        row = next(job.tables["items"].local_rows())[1][0]
        values = row if route == "stock" else job.weights["layers.0.up.weight"][0].detach()[0]
        pattern = values.cpu().numpy().tobytes()
        (file,) = [file for file in path.rglob("*.distcp") if pattern in file.read_bytes()]
        file.write_bytes(file.read_bytes().replace(pattern, bytes([pattern[0] ^ 1]) + pattern[1:]))
    before = tables_of([job.run(1).snapshot()])
    message = error_of(job.load, route, path)
    assert tables_of([job.snapshot()]) == before
    return message


@pytest.mark.parametrize(("route", "names"), [("stock", "'items'"), ("streaming", ".distcp")])
def test_an_altered_checkpoint_changes_no_table(megatron, tmp_path, route, names):
    for message in megatron(2).run(load_damaged, route, tmp_path):
        assert names in message and "checksum" in message


def through_plain_state_dicts(case):
    job = Saving(case).run(2)
    model, optimizer = copy.deepcopy((job.chunks[0].state_dict(), job.optimizer.state_dict()))
    saved = job.snapshot()
    job.run(1).optimizer.load_state_dict(optimizer)
    job.chunks[0].load_state_dict(model)
    dense = {key: value for key, value in model.items() if ".table." not in key}
    return saved, job.snapshot(), error_of(job.chunks[0].load_state_dict, dense, False)


@each({"one_child": case_of(dp=2), "experts": case_of(dp=2, ep=2)})
def test_plain_state_dicts_hold_the_tables_too(megatron, case):
    saved, loaded, messages = zip(*megatron(2).run(through_plain_state_dicts, case), strict=True)
    assert everything(loaded) == everything(saved)
    assert all("table 'items': it is not in" in message for message in messages)


def use_de_save(path):
    job = Saving(case_of(tp=2))
    return [error_of(de.save, job.chunks, optimizer, path) for optimizer in (job.optimizer, None)]


def test_de_save_refuses_what_only_megatron_can_save(megatron, tmp_path):
    for messages in megatron(2).run(use_de_save, tmp_path):
        assert all("mcore.save" in message for message in messages)
