"""`dynemb train` and `recommend` from the command line, with the tables on the CUDA kernels."""

import shutil
import subprocess
import sys

import pytest

from tests.cli.commands import output_of
from tests.recipes import shop
from tests.recipes.training import metrics_of
from tools.gpu import demo

pytestmark = [pytest.mark.usefixtures("emulated"), pytest.mark.timeout(600)]


def dynemb(*words, gpus):
    command = sys.executable, "-m", "tests.emulation.as_cuda", gpus, "megatron_dynemb.cli", *words
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done.stdout


def recommended(run, user):
    _, *lines = output_of("recommend", run, "--user", user).splitlines()
    assert len(lines) == 10
    return [line.split()[2] for line in lines]


@pytest.mark.parametrize(("recipe", "layout"), [("hstu", "2-ranks"), ("dlrm", "1-rank")])
def test_on_one_gpu_the_groceries_give_the_cpus_losses(tmp_path, recipe, layout):
    on_device, on_cpu = f"{recipe}-{layout}", f"{recipe}-cpu"
    for name, device in ((on_device, "emulated"), (on_cpu, "cpu")):
        printed = dynemb(*demo.runs(short=True)[name], f"--out={tmp_path / name}", gpus=1)
        assert f"On {device} over " in printed
    measured = demo.measure(tmp_path)
    assert measured["differences"][on_device] and not demo.problems(measured, short=True)
    if recipe == "hstu":
        assert recommended(tmp_path / on_device, 900) == recommended(tmp_path / on_cpu, 900)


def test_a_pipeline_on_two_gpus_gives_the_cpus_losses_and_its_run_resumes_on_the_cpu(tmp_path):
    data = shop.written(shop.random_shop([3, 9, 5, 7, 4, 8, 6, 3, 5]), tmp_path / "shop.csv")
    train = "train", f"--data={data}", *shop.SMALL.split(), "--steps=3", "--log-interval=1"
    train += "--dropout=0", "--microbatches=2"
    runs = on_gpus, on_cpu = tmp_path / "gpus", tmp_path / "cpu"
    dynemb(*train, f"--out={on_gpus}", "--pipeline-model-parallel-size=2", gpus=2)
    dynemb(*train, f"--out={on_cpu}", "--device=cpu", "--ranks=1", gpus=2)
    losses = [[point["loss"] for point in metrics_of(run)["training"]] for run in runs]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and len(losses[0]) == 3

    shutil.rmtree(on_gpus / "export")
    layout = "--device=cpu", "--ranks=1", "--pipeline-model-parallel-size=1"
    assert "Resuming after step 3" in dynemb("train", f"--resume={on_gpus}", *layout, gpus=2)
    assert recommended(on_gpus, "u1") == recommended(on_cpu, "u1")
