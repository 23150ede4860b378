"""What a device saves, the CPU loads, and the other way round."""

import pytest
import torch

import megatron_dynemb as de
from tests import devices
from tests.checkpoint import served
from tests.checkpoint.scenario import Run, merged

pytestmark = pytest.mark.skipif(devices.current() == devices.CPU, reason="it takes a second device")


def trained():
    return Run().train(0, 2).track_changes().train(2, 4)


def save(path):
    run = trained()
    de.save(run.wrapped, run.trainers, path)
    return run.model.items.device.type, run.snapshot()


def load(path):
    run = Run(seed=1)
    de.load(run.wrapped, run.trainers, path)
    return run.model.items.device.type, run.snapshot()


def on_the_cpu(function, *args):
    with devices.CPU:
        return function(*args)


def test_a_checkpoint_keeps_its_bits_both_ways(ranks, device, tmp_path):
    for index, (source, target) in enumerate([(device.type, "cpu"), ("cpu", device.type)]):
        wholes = []
        for kind, action in ((source, save), (target, load)):
            path = tmp_path / str(index)
            results = [on_the_cpu(action, path)] if kind == "cpu" else ranks(2).run(action, path)
            kinds, snapshots = zip(*results, strict=True)
            assert set(kinds) == {kind}
            wholes.append(merged(snapshots))
        assert wholes[0] == wholes[1] and len(wholes[0]["items", "rows"]) == 60


def test_state_dicts_hold_host_tensors_and_load_on_the_cpu():
    run, twin = trained(), on_the_cpu(Run)
    model, optimizer = run.model.state_dict(), run.sparse.state_dict()
    assert model["items.weights"].is_cpu and not model["head.weight"].is_cpu
    twin.model.load_state_dict(model)
    twin.sparse.load_state_dict(optimizer)
    assert twin.model.items.device == devices.CPU
    assert merged([twin.snapshot()]) == merged([run.snapshot()])


def test_a_server_on_the_cpu_follows_a_devices_exports(tmp_path):
    model, optimizer = served.start(capacity=20)
    token = None
    for turn in range(2):
        served.step(model, optimizer, range(15 * turn, 15 * turn + 15))
        token = de.export(model, tmp_path / str(turn), since=token)
    server = on_the_cpu(served.serve, tmp_path / "0", tmp_path / "1")
    theirs, ours = on_the_cpu(served.rows_of, server), served.rows_of(model)
    assert theirs["items"][1].is_cpu and len(theirs["items"][0]) == 20
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0, check_device=False)
