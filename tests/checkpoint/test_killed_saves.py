"""A process that is killed at any moment of a save leaves a checkpoint that loads."""

import contextlib
import itertools
import os
import signal
import sys

import pytest
import torch.distributed as dist

import megatron_dynemb as de
from tests.checkpoint.scenario import Run, merged
from tests.probes import error_of
from tests.ranks import Ranks

# What is on the disk changes in these calls alone. `__exit__` closes a file.
FILE_CALLS = {"mkdir", "open", "write", "seek", "flush", "__exit__", "replace", "unlink", "rmdir"}


def die_after(count, names=FILE_CALLS):
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in names and next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def loaded(path):
    run = Run(seed=1)
    return de.load(run.wrapped, run.trainers, path), run.snapshot()


def kill_after_each_call(path):
    """Returns which checkpoint each kill left."""
    runs = {"old": Run().train(0, 2), "new": Run().train(0, 4)}
    outcomes = ["new"]
    for count in itertools.count():
        if outcomes[-1] == "new":
            de.save(runs["old"].model, runs["old"].trainers, path, extra="old")
        assert len(os.listdir(path)) <= 2 + outcomes.count("old")
        if not (child := os.fork()):
            try:
                die_after(count)
                de.save(runs["new"].model, runs["new"].trainers, path, extra="new")
            finally:
                os._exit(0)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        which, snapshot = loaded(path)
        assert merged([snapshot]) == merged([runs[which].snapshot()])
        outcomes.append(which)
        if not killed:
            return outcomes[1:]


@pytest.mark.cpu_only  # a forked child cannot use its parent's GPU
def test_a_kill_after_any_call_leaves_the_old_checkpoint_or_the_new(ranks, tmp_path):
    (outcomes,) = ranks(1).run(kill_after_each_call, tmp_path)
    assert [which for which, _ in itertools.groupby(outcomes)] == ["old", "new"]
    assert outcomes.count("old") > 50 and outcomes.count("new") > 5
    assert len(os.listdir(tmp_path)) == 2, "a save removes what killed ones left"


def save_twice(path, victim):
    run = Run().train(0, 2)
    de.save(run.wrapped, run.trainers, path, extra="old")
    saved = run.snapshot()
    everyone = [None, None]
    dist.all_gather_object(everyone, saved)
    run.train(2, 4)
    if dist.get_rank() == victim:
        die_after(0 if victim else 3, {"fsync"})  # its first table's file is whole
    return everyone, error_of(de.save, run.wrapped, run.trainers, path, extra="new")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_ends_the_save_on_the_other(tmp_path, victim):
    with contextlib.closing(Ranks(2, group_timeout=30)) as pair:
        saved, message = pair.run(save_twice, tmp_path, victim, may_die=[victim])[1 - victim]
    assert "another rank has died" in message
    which, snapshot = loaded(tmp_path)
    assert (which, merged([snapshot])) == ("old", merged(saved))
