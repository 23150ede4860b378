"""A run whose log and folder are on an S3 server resumes after a kill, with the same bits."""

import contextlib
import json
import os
import signal
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_dynemb import cli, files
from megatron_dynemb.checkpoint import manifest
from megatron_dynemb.recipes import registry
from megatron_dynemb.recipes.run.ownership import Claim
from tests import stores
from tests.cli.commands import output_of
from tests.mcore.conftest import MegatronPools
from tests.recipes.run.test_resume import SHOP
from tests.recipes.shop import SMALL, written
from tests.recipes.training import _on_rank, metrics_of, train_on

pytestmark = pytest.mark.timeout(480)

JOB = "--ranks 2 --microbatches 1 --log-interval 1 --save-interval 2"
FLAGS = f"{SMALL} {JOB} --steps 6"


@pytest.fixture(scope="module")
def connected(s3_server):
    """Pools whose ranks reach the server."""
    with contextlib.closing(MegatronPools()) as pools:

        def pool(size):
            pools(size).run(stores.connect, s3_server.environment)
            return pools(size)

        yield pool


@pytest.fixture
def data(bucket, tmp_path):
    files.upload(written(SHOP, tmp_path / "shop.csv"), files.locate(f"{bucket}/shop.csv"))
    return f"{bucket}/shop.csv"


def killed_before_the_second_commit(main):
    """Rank 0 dies with all files of step 4 stored. The other rank then loses its peer."""
    commit, calls = manifest.commit, iter([False, True])

    def commit_or_die(*arguments):
        if next(calls):
            os.kill(os.getpid(), signal.SIGKILL)
        commit(*arguments)

    with mock.patch.object(manifest, "commit", commit_or_die), contextlib.suppress(RuntimeError):
        _on_rank(main, {}, registry.load_recipe)


def test_a_killed_run_resumes_from_its_last_whole_checkpoint(connected, bucket, data, tmp_path):
    run, local = f"{bucket}/run", tmp_path / "run"
    train_on(connected, f"--data {tmp_path}/shop.csv {FLAGS} --out {local}")
    pool = connected(2)

    def run_on_ranks(main, **launch):
        pool.run(killed_before_the_second_commit, main, may_die=(0, 1))
        pool.close()

    with mock.patch.object(cli.ranks, "run_on_ranks", run_on_ranks):
        cli.main(["train", "--device=cpu", *f"--data {data} {FLAGS} --out {run}".split()])
    assert len(list(files.locate(f"{run}/checkpoint").iterdir())) == 3  # two saves, one manifest
    assert "after 2 steps" in output_of("inspect", f"{run}/checkpoint", "--verify")

    outcome = train_on(connected, f"--resume {run} {JOB}")
    assert outcome.results == [0, 0] and "Resuming after step 2" in outcome.printed
    folder = files.locate(run)
    assert json.loads((folder / "metrics.json").read_bytes()) == metrics_of(local)
    assert json.loads((folder / "config.json").read_bytes())["recipe"]["data"] == data
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(list((folder / "checkpoint").iterdir())) == 2
    assert output_of("recommend", run, "--user=u1") == output_of("recommend", local, "--user=u1")

    (tmp_path / "events").mkdir()
    for file in (folder / "tensorboard").iterdir():
        files.download(file, tmp_path / "events" / file.name)
    logged = EventAccumulator(str(tmp_path / "events")).Reload().Scalars("training/loss")
    losses = [point["loss"] for point in metrics_of(local)["training"]]
    assert [event.value for event in logged] == pytest.approx(losses)


class TakenOverInStep3:
    """Loads the recipe, and makes another job claim the folder while step 3 gets its batch."""

    def __init__(self, run):
        self.run, self.load_recipe = run, registry.load_recipe

    def __reduce__(self):
        return TakenOverInStep3, (self.run,)

    def __call__(self, config, cache):
        recipe = self.load_recipe(config, cache)
        microbatches = recipe.microbatches

        def claimed(model, place, step):
            if step == 3:
                Claim(files.locate(self.run)).take_over()
            return microbatches(model, place, step)

        recipe.microbatches = claimed
        return recipe


def test_a_job_stops_before_it_writes_over_a_newer_one(connected, bucket, data):
    run = f"{bucket}/run"
    command = f"--data {data} {FLAGS} --out {run}"
    for message in train_on(connected, command, load_recipe=TakenOverInStep3(run)).results:
        assert message.startswith(f"another job has started in {run!r}")
    assert "after 2 steps" in output_of("inspect", f"{run}/checkpoint")
    assert len(json.loads(files.locate(f"{run}/metrics.json").read_bytes())["training"]) == 2
