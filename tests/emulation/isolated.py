"""Runs scenarios on another build of the kernels, in a process of its own.

    python -m tests.emulation.isolated LIBRARY [MUTANT:SCENARIO ...]

Each mutant runs in a child, and gets a line that says how it ended. With none, all scenarios run.
"""

import ctypes
import os
import signal
import sys
from pathlib import Path

import torch

import megatron_dynemb as de
from tests.emulation import device, scenarios

SCENARIOS = {
    "training": (scenarios.training, [37, "Adam"], {"shift": 1, "learn_weights": True}),
    "16 bits": (scenarios.training, [260, "Adagrad", torch.bfloat16], {"bags": 8}),
    "two tiers": (scenarios.training, [3, "SGD", torch.float16], {"device_bytes": 64}),
    "freed": (scenarios.training, [6], {"calls": 3, "exchange": de.Exchange(working_set_bytes=0)}),
    "empty": (scenarios.training, [4], {"bags": 0}),
    "hot keys": (scenarios.hot_keys, [], {}),
    "long bags": (scenarios.long_bags, [], {"lengths": (3, 1100, 2100)}),
    "averages": (scenarios.averages, [], {}),
    "many tables": (scenarios.training_many_tables, [12], {}),
    "full buckets": (scenarios.full_buckets, [], {}),
    "eviction": (scenarios.eviction, [de.LRU()], {}),
}


def run(name):
    scenario, args, kwargs = SCENARIOS[name]
    scenarios.assert_same_as_on_cpu(scenario, device.install(), *args, **kwargs)


def fate(library, mutant, scenario):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(120)
        ctypes.c_int.in_dll(ctypes.CDLL(library), "mutant").value = mutant
        try:
            run(scenario)
            os.write(writer, b"survived")
        except Exception as error:
            os.write(writer, str(error).splitlines()[0].encode())
        finally:
            os._exit(0)
    os.close(writer)
    status = os.waitpid(child, 0)[1]
    with open(reader) as pipe:
        return pipe.read() or f"ended with status {status}"


if __name__ == "__main__":
    torch.set_num_threads(1)  # so that it can fork
    device.install(Path(sys.argv[1]))
    torch.optim.SGD([torch.zeros(1)])  # its slow imports, once for all children
    for name in [] if sys.argv[2:] else SCENARIOS:  # torch cannot fork after a backward
        run(name)
    for argument in sys.argv[2:]:
        mutant, scenario = argument.split(":")
        print(fate(sys.argv[1], int(mutant), scenario), flush=True)
