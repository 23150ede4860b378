"""``mcore.pretrain`` trains the example's table, reports on it, and refuses what cannot work.

Megatron takes seconds to import, so all cases but one run on two ranks started from this file.
"""

import importlib.util
import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

HAS_TRAINING = importlib.util.find_spec("megatron.training") is not None
needs_training = pytest.mark.skipif(
    not HAS_TRAINING, reason="this megatron-core does not ship megatron.training"
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrain_gpt_ngram.py"
STEPS = 6
ARGUMENTS = f"""
    --distributed-backend {"nccl" if torch.cuda.is_available() else "gloo"}
    --distributed-timeout-minutes 1 --transformer-impl local
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --hidden-dropout 0 --attention-dropout 0
    --seq-length 16 --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 8
    --mock-data --tokenizer-type NullTokenizer --vocab-size 512 --num-workers 0
    --lr 0.01 --train-iters {STEPS} --eval-iters 1 --eval-interval 3 --log-interval 3
    --tensorboard-log-interval 2 --timing-log-level 2 --log-timers-to-tensorboard
"""
TRAINED = {
    "data": "--log-params-norm",
    "pipeline": "--pipeline-model-parallel-size 2",
    "tied": "--pipeline-model-parallel-size 2",
    "tensor": "--tensor-model-parallel-size 2",
    "overlap": "--bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
    "rerun": "--rerun-mode report_determinism_stats",
    "provider": "",
}
UNTRAINED = {"skip": "--skip-train", "frozen": "--freeze-all-layers"}
# Under a pipeline the last rank holds no table, and must raise all the same.
REFUSED = {
    "--ckpt-format torch": "--ckpt-format torch --save {directory}/checkpoint --save-interval 2 "
    "--pipeline-model-parallel-size 2",
}
# Megatron's own validation of these flags needs a GPU, so they are set in the finished config.
REFUSED_SETTINGS = {
    "--use-megatron-fsdp": "ddp.use_megatron_fsdp",
    "--optimizer-cuda-graph": "optimizer.optimizer_cuda_graph",
    "--cuda-graph-impl": "model.transformer.cuda_graph_impl=local",
    "--optimizer muon": "optimizer.optimizer=muon",
    "--freeze-base-model-for-mtp": "model.transformer.freeze_base_model_for_mtp",
}


class Run:
    """One call of ``mcore.pretrain`` on the example, and what this rank saw of it."""

    def __init__(self, example, directory, options):
        from megatron.training.callbacks import CallbackManager

        sys.argv[1:] = f"{ARGUMENTS} --tensorboard-dir {directory} {options}".split()
        self.example, self.config = example, example["configure"]()
        self.seen = {"keys": [], "bytes_sent": [], "evaluated": False}
        self.callbacks = CallbackManager()
        self.callbacks.register("on_train_step_start", lambda _: self.seen["keys"].append([]))
        self.callbacks.register("on_train_step_end", self.note_bytes)
        self.callbacks.register("on_data_init_start", self.find_table)
        self.callbacks.register("on_test_end", self.inspect_table)

    def find_table(self, context):
        import megatron_dynemb as de

        tables = (part for part in context.model[0].modules() if isinstance(part, de.Table))
        self.table = next(tables, None)

    def forward_step(self, batches, model):
        batch = next(batches)
        if model.training and self.table is not None:
            self.seen["keys"][-1] += (
                self.example["trigram_keys"](batch["tokens"]).flatten().tolist()
            )
        return self.example["forward_step"](iter([batch]), model)

    def note_bytes(self, context):
        sent = 0 if self.table is None else self.table.stats(local=True).bytes_sent
        self.seen["bytes_sent"].append(sent)

    def inspect_table(self, context):
        self.seen["evaluated"] = True
        if self.table is not None:
            keys = torch.tensor([key for step in self.seen["keys"] for key in step]).long()
            self.seen["rows"], trained = self.table.num_rows(), self.table.read(keys)
            self.table.erase(keys)
            moved = (trained - self.table.read(keys)).abs().amax(dim=1)
            self.seen["unmoved"] = int((moved < 1e-5).sum())

    def tie_last_stage(self, chunks):
        import megatron_dynemb as de

        def add_to_loss(gpt, inputs, losses):
            return losses + gpt.ngrams(self.example["trigram_keys"](inputs[0])).square().sum(-1)

        if chunks[0].post_process:
            chunks[0].ngrams = de.Embedding(de.Table("ngrams", 32))
            chunks[0].register_forward_hook(add_to_loss)
        return chunks

    def provider(self, pre_process, post_process, config, pg_collection):
        model = self.config.model
        gpt = model.get_builder_cls()(model).build_model(pg_collection, pre_process, post_process)
        return self.example["add_table"]([gpt])[0]

    def finish(self, use_provider=False):
        from megatron.core.enums import ModelType
        from megatron.training import get_tensorboard_writer, training

        from megatron_dynemb import mcore
        from megatron_dynemb.errors import TableError

        before = (training.get_megatron_optimizer, list(self.config.model.pre_wrap_hooks))
        try:
            mcore.pretrain(
                self.config,
                self.example["datasets"],
                ModelType.encoder_or_decoder,
                self.forward_step,
                self.provider if use_provider else None,
                callbacks=self.callbacks,
            )
        except TableError as error:
            self.seen["error"] = str(error)
        after = (training.get_megatron_optimizer, self.config.model.pre_wrap_hooks)
        self.seen["restored"] = before == after
        if get_tensorboard_writer():
            get_tensorboard_writer().close()
        training.destroy_global_state()
        return self.seen


def options_named(run, setting):
    from megatron_dynemb.mcore.pretrain.options import unsupported_options

    path, _, value = setting.partition("=")
    *parents, name = path.split(".")
    owner = run.config
    for parent in parents:
        owner = getattr(owner, parent)
    stock = getattr(owner, name)
    setattr(owner, name, value or True)
    named = unsupported_options(run.config)
    setattr(owner, name, stock)
    return named


def run_rank(directory):
    example = runpy.run_path(str(EXAMPLE))
    results = {}
    for name, options in {**TRAINED, **UNTRAINED, **REFUSED}.items():
        run = Run(
            example, directory / name.split()[0].strip("-"), options.format(directory=directory)
        )
        if name == "tied":
            run.config.model.pre_wrap_hooks.append(run.tie_last_stage)
        results[name] = run.finish(use_provider=name == "provider")
    options = REFUSED["--ckpt-format torch"].format(directory=directory)
    run = Run(example, directory / "refused", options)
    results["--ckpt-format torch, provider"] = run.finish(use_provider=True)

    run = Run(example, directory / "no_table", f"--save {directory}/dense --save-interval {STEPS}")
    run.config.model.pre_wrap_hooks.clear()
    results["no_table"] = run.finish()

    run = Run(example, directory / "settings", "")
    results["named"] = {flag: options_named(run, path) for flag, path in REFUSED_SETTINGS.items()}
    (directory / f"{dist.get_rank()}.json").write_text(json.dumps(results))


def torchrun(*arguments):
    from tests import devices  # the ranks that run this file cannot import it

    devices.require_a_gpu_each(2)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    command = [sys.executable, *launch.split(), *arguments]
    env = {**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # tensor parallelism demands it
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=240)
        finally:
            job.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    assert job.returncode == 0, output[-8000:]
    return output


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrain")
    torchrun(__file__, directory)
    return directory


def seen(directory, name):
    return [json.loads((directory / f"{rank}.json").read_text())[name] for rank in range(2)]


def scalars(directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory)).Reload()
    return {
        tag: {event.step: event.value for event in events.Scalars(tag)}
        for tag in events.Tags()["scalars"]
    }


def distinct_keys(ranks, steps=STEPS):
    return len({key for rank in ranks for step in rank["keys"][:steps] for key in step})


@needs_training
def test_example_runs_as_a_script_and_logs_its_table(directory, tmp_path):
    output = torchrun(EXAMPLE, *ARGUMENTS.split(), "--tensorboard-dir", tmp_path)
    logged = re.findall(r"iteration +(\d+)/.* table ngrams: (\d+) rows", output)
    ranks = seen(directory, "data")
    assert logged == [(str(step), str(distinct_keys(ranks, step))) for step in (1, 3, 6)]
    assert re.search(r"dynemb-lookup \.+: \(", output)


@needs_training
@pytest.mark.parametrize("name", TRAINED)
def test_every_trained_key_gets_a_row_that_moves(directory, name):
    ranks = seen(directory, name)
    # Evaluation meets other keys, and must add none.
    assert ranks[0]["rows"] == distinct_keys(ranks) > 100
    assert ranks[0]["unmoved"] == 0


@needs_training
@pytest.mark.parametrize("name", ["data", "pipeline", "tied"])
def test_tensorboard_has_the_statistics_of_each_interval(directory, name):
    ranks, written = seen(directory, name), scalars(directory / name)
    expected = {figure: {} for figure in ("rows", "inserts", "repeated-ids", "bytes-sent")}
    for step in (2, 4, 6):
        lookups = [keys for rank in ranks for keys in rank["keys"][step - 2 : step]]
        sent = [[0, *rank["bytes_sent"]] for rank in ranks]
        expected["rows"][step] = distinct_keys(ranks, step)
        expected["inserts"][step] = (expected["rows"][step] - distinct_keys(ranks, step - 2)) / 2
        distinct = sum(len(set(keys)) for keys in lookups)
        expected["repeated-ids"][step] = 1 - distinct / sum(map(len, lookups))
        expected["bytes-sent"][step] = sum(rank[step] - rank[step - 2] for rank in sent) / 2
    for figure, values in expected.items():
        assert written[f"dynemb/ngrams/{figure}"] == pytest.approx(values), figure
    assert written["dynemb/ngrams/bytes"][STEPS] >= expected["rows"][STEPS] * 32 * 4
    for phase in ("lookup", "accumulate", "exchange", "update"):
        assert written[f"dynemb-{phase}-time"][STEPS] > 0


@needs_training
def test_megatrons_own_figures_are_still_logged(directory):
    ours, stock = scalars(directory / "data"), scalars(directory / "no_table")
    assert ours["learning-rate"] == stock["learning-rate"]
    assert ours["params-norm"][STEPS] > 0
    assert ours["lm loss validation"][STEPS] != stock["lm loss validation"][STEPS]


@needs_training
@pytest.mark.parametrize("name", ["rerun", "provider"])
def test_reruns_and_providers_change_no_result(directory, name):
    expected, written = scalars(directory / "data"), scalars(directory / name)
    for tag in ("lm loss", "grad-norm", "dynemb/ngrams/rows"):
        assert written[tag] == expected[tag]


@needs_training
@pytest.mark.parametrize("name", UNTRAINED)
def test_evaluation_alone_stores_nothing(directory, name):
    assert [rank["rows"] for rank in seen(directory, name)] == [0, 0]


@needs_training
@pytest.mark.parametrize("name", [*REFUSED, "--ckpt-format torch, provider"])
def test_other_checkpoint_formats_are_refused_on_every_rank_before_training(directory, name):
    for rank in seen(directory, name):
        assert f"{name.split(',')[0]} (" in rank["error"]
        assert "'ngrams'" in rank["error"]
        assert not rank["keys"] and not rank["evaluated"]


@needs_training
@pytest.mark.parametrize("flag", REFUSED_SETTINGS)
def test_other_unsupported_options_are_named(directory, flag):
    (named,) = seen(directory, "named")[0][flag]
    assert named.startswith(f"{flag} (")


@needs_training
def test_a_model_without_tables_saves_and_logs_as_before(directory):
    assert (directory / "dense" / f"iter_{STEPS:07}").is_dir()
    assert not [tag for tag in scalars(directory / "no_table") if "dynemb" in tag]


@needs_training
@pytest.mark.parametrize("name", ["data", "--ckpt-format torch"])
def test_megatron_is_restored_after_a_run_and_after_an_error(directory, name):
    assert all(rank["restored"] for rank in seen(directory, name))


@pytest.mark.skipif(HAS_TRAINING, reason="this megatron-core ships megatron.training")
def test_missing_training_package_says_what_to_install():
    from megatron_dynemb import mcore

    with pytest.raises(ImportError, match=r"needs megatron\.training.*0\.21"):
        mcore.pretrain()


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
