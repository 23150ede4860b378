"""Stock Megatron trains on CPU and gloo, and every layout reaches the same losses.

CPU mode changes torch for the whole process, so the cases run on ranks started from this file.
"""

import json
import logging
import os
import subprocess
import sys
import zlib
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.cpu_only

STEPS, BATCH, LENGTH, VOCABULARY, LAYERS = 3, 8, 8, 32, 4


@dataclass(frozen=True, kw_only=True)
class Layout:
    model: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)
    tolerance: float = 1e-4
    same_as: str = "data"


SHARDED = {"use_distributed_optimizer": True}
OVERLAP = {**SHARDED, "overlap_grad_reduce": True, "bucket_size": 1000}
PIPELINE = {"pipeline_model_parallel_size": 2}
INTERLEAVED = {**PIPELINE, "virtual_pipeline_model_parallel_size": 2}
TENSOR = {"tensor_model_parallel_size": 2}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
FP16 = {"fp16": True, "params_dtype": torch.float16}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
EXPERTS = {"num_moe_experts": 4, "add_bias_linear": False}
SPLIT_EXPERTS = {**EXPERTS, "expert_model_parallel_size": 2}
DROPOUT = {**TENSOR, "hidden_dropout": 0.3, "attention_dropout": 0.3}
REFERENCES = {
    "data": Layout(),
    "experts": Layout(model=EXPERTS),
    "dropout": Layout(model=DROPOUT),
}
LAYOUTS = {
    "distributed_optimizer": Layout(ddp=SHARDED),
    "two_optimizer_instances": Layout(ddp={**SHARDED, "num_distributed_optimizer_instances": 2}),
    "overlap_grad_reduce": Layout(ddp=OVERLAP),
    "overlap_param_gather": Layout(ddp={**OVERLAP, "overlap_param_gather": True}),
    "average_in_collective": Layout(ddp={**SHARDED, "average_in_collective": True}),
    "check_for_nan_in_grad": Layout(ddp={"check_for_nan_in_grad": True}),
    "tensor": Layout(model=TENSOR),
    "sequence": Layout(model={**TENSOR, "sequence_parallel": True}),
    "pipeline": Layout(model=PIPELINE),
    "interleaved": Layout(model=INTERLEAVED),
    "overlap_p2p": Layout(
        model={
            **INTERLEAVED,
            "overlap_p2p_comm": True,
            "batch_p2p_comm": False,
            "deallocate_pipeline_outputs": True,
        }
    ),
    "recompute": Layout(model=RECOMPUTE),
    "bf16": Layout(model=BF16, ddp=SHARDED, optimizer=BF16, tolerance=0.05),
    "fp16": Layout(model=FP16, optimizer={**FP16, "initial_loss_scale": 256.0}, tolerance=0.01),
    "recompute_with_dropout": Layout(model={**DROPOUT, **RECOMPUTE}, same_as="dropout"),
    "expert_all_gather": Layout(model=SPLIT_EXPERTS, same_as="experts"),
    "expert_all_to_all": Layout(
        model={**SPLIT_EXPERTS, "moe_token_dispatcher_type": "alltoall"}, same_as="experts"
    ),
}


class SequenceParallelNorm(torch.nn.LayerNorm):
    """Megatron refuses torch's norm under sequence parallelism, for want of this mark."""

    def __init__(self, config, hidden_size, eps, **kwargs):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = self.bias.sequence_parallel = True


def layer_spec(config):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    if not config.sequence_parallel:
        return spec
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = SequenceParallelNorm
    return TransformerBlockSubmodules([spec] * LAYERS, SequenceParallelNorm)


def build_chunk(config, vp_stage):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer.module import Float16Module

    stage = {"ignore_virtual": False, "vp_stage": vp_stage}
    model = GPTModel(
        config,
        layer_spec(config),
        VOCABULARY,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(**stage),
        post_process=parallel_state.is_pipeline_last_stage(**stage),
        position_embedding_type="rope",
        vp_stage=vp_stage,
    )
    set_layout_free_weights(model)
    return Float16Module(config, model) if config.fp16 or config.bf16 else model


def set_layout_free_weights(model):
    """Give each weight values that depend on its place in the whole model only."""
    from megatron.core import parallel_state

    tp, tp_rank = (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_tensor_model_parallel_rank(),
    )
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            continue
        parts = name.split(".")
        if "layers" in parts:
            parts[2] = str(model.decoder.layers[int(parts[2])].layer_number)
        if "local_experts" in parts:
            at = parts.index("local_experts") + 1
            first = parallel_state.get_expert_model_parallel_rank() * (
                model.config.num_moe_experts // model.config.expert_model_parallel_size
            )
            parts[at] = str(first + int(parts[at]))
        seed = zlib.crc32(".".join(parts).encode())
        split = getattr(parameter, "tensor_model_parallel", False)
        shape, dim = list(parameter.shape), parameter.partition_dim if split else 0
        shape[dim] *= tp if split else 1
        whole = 0.2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        parameter.data.copy_(whole.chunk(tp, dim)[tp_rank] if split else whole)


def forward_step(batches, model):
    tokens = next(batches)
    positions = torch.arange(LENGTH, device="cuda").expand(len(tokens), -1)
    losses = model(tokens[:, :-1].cuda(), positions, None, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.float().mean(), {"loss": losses.float().mean().item()})


def train(layout, timers=None, step=forward_step):
    """Return the whole job's loss and gradient norm of each step; a skipped step has no norm."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        **{
            "num_layers": LAYERS,
            "hidden_size": 16,
            "num_attention_heads": 4,
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "use_cpu_initialization": True,
            "pipeline_dtype": torch.float32,
            "finalize_model_grads_func": finalize_model_grads,
            "timers": timers,
            **layout.model,
        }
    )
    ddp = DistributedDataParallelConfig(**layout.ddp)
    virtual = config.virtual_pipeline_model_parallel_size
    parallel_state.destroy_model_parallel()
    # Megatron only forgets most of its groups, and each has a thread that polls.
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        virtual,
        expert_model_parallel_size=config.expert_model_parallel_size,
        num_distributed_optimizer_instances=ddp.num_distributed_optimizer_instances,
        distributed_timeout_minutes=1,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    chunks = [
        DistributedDataParallel(config, ddp, build_chunk(config, stage))
        for stage in (range(virtual) if virtual else [None])
    ]
    optimizer_config = OptimizerConfig(
        lr=0.01,
        use_distributed_optimizer=ddp.use_distributed_optimizer,
        overlap_param_gather=ddp.overlap_param_gather,
        timers=timers,
        **layout.optimizer,
    )
    optimizer = get_megatron_optimizer(optimizer_config, chunks)
    config.grad_scale_func = optimizer.scale_loss
    if ddp.overlap_grad_reduce:
        config.no_sync_func = chunks[0].no_sync

    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator())
    mine = tokens.chunk(parallel_state.get_data_parallel_world_size())[
        parallel_state.get_data_parallel_rank()
    ].split(2)
    history = []
    for _ in range(STEPS):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        outputs = get_forward_backward_func()(
            forward_step_func=step,
            data_iterator=[iter(mine) for _ in chunks],
            model=chunks,
            num_microbatches=len(mine),
            seq_length=LENGTH,
            micro_batch_size=2,
            forward_only=False,
        )
        _, norm, _ = optimizer.step()
        total = torch.tensor([sum(output["loss"] for output in outputs), float(len(outputs))])
        dist.all_reduce(total)
        history.append([float(total[0] / total[1]), None if norm is None else float(norm)])
    return history


def timer_log():
    from megatron.core.timers import Timers

    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("megatron.core.timers")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    timers = Timers(log_level=2, log_option="minmax")
    train(LAYOUTS["distributed_optimizer"], timers)
    timers.log(["forward-backward", "all-grads-sync", "params-all-gather"], rank=0, barrier=True)
    return "\n".join(lines)


def random_draws():
    """Each tensor-parallel rank's draw inside Megatron's fork of the generator, and after it."""
    from megatron.core import tensor_parallel

    tensor_parallel.model_parallel_cuda_manual_seed(7, tp_rank=dist.get_rank())
    with tensor_parallel.get_cuda_rng_tracker().fork():
        inside = torch.rand(()).item()
    draws = [None, None]
    dist.all_gather_object(draws, [inside, torch.rand(()).item()])
    return draws


def nan_error():
    try:
        train(LAYOUTS["check_for_nan_in_grad"], step=poisoned_forward_step)
    except RuntimeError as error:
        return str(error)
    return "no error"


def poisoned_forward_step(batches, model):
    losses, loss_function = forward_step(batches, model)
    return losses * float("nan"), loss_function


def all_results():
    from torch._dynamo.utils import counters

    results = {name: train(layout) for name, layout in {**REFERENCES, **LAYOUTS}.items()}
    huge_scale = {**FP16, "initial_loss_scale": 2.0**30, "hysteresis": 1}
    results["overflow"] = train(Layout(model=FP16, optimizer=huge_scale))
    results["draws"] = random_draws()
    results["timers"] = timer_log()
    results["compiled_frames"] = counters["frames"]["total"]
    results["nan"] = nan_error()
    return results


def run_rank(rank, directory, layouts):
    from megatron_dynemb.mcore.cpu import enable_cpu

    enable_cpu()
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{directory}/store", timedelta(seconds=60), world_size=2, rank=rank
    )
    results = {name: train(LAYOUTS[name]) for name in layouts} or all_results()
    (directory / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


def run_job(directory, layouts=(), env=os.environ):
    """Train the named layouts on two ranks, or with none named run every case."""
    commands = [[sys.executable, __file__, rank, directory, *layouts] for rank in "01"]
    ranks = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return json.loads((directory / "0.json").read_text())


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("cpu_mode"))


@pytest.mark.parametrize("name", ["data", "experts"])
def test_loss_falls(results, name):
    assert results[name][-1][0] < results[name][0][0] - 0.3


def test_dropout_changes_the_loss(results):
    assert results["dropout"][0][0] != pytest.approx(results["data"][0][0], rel=1e-3)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_keeps_loss_and_norm(results, name):
    layout = LAYOUTS[name]
    torch.testing.assert_close(
        results[name], results[layout.same_as], rtol=layout.tolerance, atol=0
    )


def test_fp16_overflow_skips_the_step(results):
    assert results["overflow"] == [[results["fp16"][0][0], None]] * STEPS


def test_nan_gradient_is_reported(results):
    assert "found NaN in local grad norm" in results["nan"]


def test_forked_generator_differs_by_rank_and_leaves_the_shared_one_alone(results):
    inside, after = zip(*results["draws"], strict=True)
    assert inside[0] != inside[1]
    assert set(after) == {torch.rand((), generator=torch.Generator().manual_seed(7)).item()}


def test_timers_are_logged(results):
    for name in ("forward-backward", "all-grads-sync", "params-all-gather"):
        assert name in results["timers"]


def test_megatron_compiles_nothing(results):
    assert results["compiled_frames"] == 0


@pytest.mark.parametrize("libraries", [["Transformer Engine", "Apex"], ["Apex"]], ids=" and ".join)
def test_installed_gpu_libraries_change_no_bit(results, tmp_path, libraries):
    from tests.mcore import gpu_libraries  # the ranks that run this file cannot import it

    layouts = ["bf16", "fp16", "pipeline", "recompute_with_dropout", "expert_all_to_all"]
    with_libraries = run_job(tmp_path, layouts, gpu_libraries.install(tmp_path, *libraries))
    assert with_libraries == {name: results[name] for name in layouts}


TORCH_STILL_WORKS = """
import logging
import os
import torch

stock = torch.zeros
from megatron_dynemb.mcore.cpu import enable_cpu
assert torch.zeros is stock, "importing changed torch"

had_cuda, log_level = torch.cuda.is_available(), logging.getLogger().level
enable_cpu()
once = torch.zeros
enable_cpu()
assert torch.zeros is once
assert (torch.cuda.is_available(), logging.getLogger().level) == (had_cuda, log_level)
assert torch.ones(1, device=torch.device("cuda:1")).is_cpu
assert torch.ones(1).type(torch.ones(1).double().type()).dtype == torch.float64
with torch.device("meta"):
    assert torch.empty(1).is_meta

class Model(torch.nn.Linear):
    def forward(self, x):
        offset = torch.arange(4, device=x.device) + torch.ones(4) + torch.tensor([2.0])
        return (super().forward(x) + offset).type(torch.float64).sin().sum()

model, x = Model(4, 4), torch.randn(3, 4)
expected = torch.autograd.grad(model(x), model.weight)
for backend in ("aot_eager", "inductor"):
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), model.weight), expected)
"""


def test_torch_and_its_compiler_still_work():
    subprocess.run([sys.executable, "-c", TORCH_STILL_WORKS], check=True, timeout=280)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
