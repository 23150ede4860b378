"""The demo outside the checkout: stopped by Ctrl-C, and finished by two `torchrun` nodes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.cli.commands import output_of
from tests.recipes.training import metrics_of

TRAIN = ["-m", "megatron_dynemb.cli", "train", "--device", "cpu", "--log-interval", "1"]
STEPS = 8
SHORT = ["--steps", str(STEPS), "--dim", "16", "--max-length", "32"]


@contextlib.contextmanager
def started(folder, *arguments):
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # It then ends its ranks.


def interrupt(folder):
    with started(folder, *TRAIN, *SHORT) as command:
        lines = [command.stdout.readline() for _ in range(7)]
        assert lines[0].startswith("The Complete Journey: 1,469,307 events of 68,509 items")
        assert lines[3] == "The file of items has 68,492 of the log's 68,509 items.\n"
        assert "data parallel 2, tensor 1, pipeline 1, microbatches 4" in lines[5]
        assert lines[6].startswith("step 1/")
        command.stdout.close()  # as when Ctrl-C ends a `| tee`
        os.killpg(command.pid, signal.SIGINT)
        assert command.wait(120) == 130
        assert command.stderr.read() == "dynemb train: interrupted\n"


def on_two_nodes(folder, *flags):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(started(folder, *torchrun, f"--node-rank={rank}", *TRAIN, *flags))
            for rank in range(2)
        ]
        outputs = [node.communicate(timeout=240) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    return [printed for printed, _ in outputs]


@pytest.mark.timeout(480)
def test_the_demo_stops_resumes_beats_popularity_and_recommends(tmp_path):
    interrupt(tmp_path)
    [run] = (tmp_path / "runs").iterdir()
    done = metrics_of(run)["training"][-1]["step"]

    first, second = on_two_nodes(tmp_path, *SHORT)
    assert f"Resuming after step {done}\n" in first
    assert second == ""
    metrics = metrics_of(run)
    assert [point["step"] for point in metrics["training"]] == [*range(1, STEPS + 1)]
    scores = {
        name: (round(each["hit@10"], 3), round(each["recall@10"], 3))
        for name, each in metrics["result"]["scores"].items()
    }
    assert scores["most popular"] == (0.312, 0.081)
    assert scores["own most bought"] == (0.482, 0.136)
    assert scores["HSTU"][0] > 0.312
    assert scores["HSTU"][1] > 0.081
    most_bought_lately = "890536 NON-CRBNTD DRNKING/MNERAL WATE"
    assert most_bought_lately in " ".join(output_of("recommend", run, "--user", 900).split())
