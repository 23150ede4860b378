"""A few seconds of work for the CUDA kernels, compared with the CPU's.

    python -m tests.emulation.smoke cuda|emulated

runs every scenario, and goes on after one that fails.
"""

import sys
import traceback

import torch

import megatron_dynemb as de
from tests import devices
from tests.emulation import bag_scenarios, scenarios

SCENARIOS = {
    "training": (scenarios.training, [37, "Adam"], {"shift": 1, "learn_weights": True}),
    "16 bits": (scenarios.training, [260, "Adagrad", torch.bfloat16], {"bags": 8}),
    "two tiers": (scenarios.training, [3, "SGD", torch.float16], {"device_bytes": 64}),
    "freed": (scenarios.training, [6], {"calls": 3, "exchange": de.Exchange(working_set_bytes=0)}),
    "empty": (scenarios.training, [4], {"bags": 0}),
    "hot keys": (scenarios.hot_keys, [], {}),
    "long bags": (scenarios.long_bags, [], {"lengths": (3, 1100, 2100)}),
    "split bags": (bag_scenarios.split_bags, [], {}),
    "row sums": (bag_scenarios.sums_and_copies, [], {}),
    "averages": (scenarios.averages, [], {}),
    "many tables": (scenarios.training_many_tables, [12], {}),
    "full buckets": (scenarios.full_buckets, [], {}),
    "eviction": (scenarios.eviction, [de.LRU()], {}),
    "queue": (scenarios.lasting_queue, [de.CustomScore()], {"steps": 4}),
    "admission": (scenarios.eviction, [de.LFU(), de.MinFrequency(2, counters=100)], {"steps": 3}),
    "search": (scenarios.search, [], {}),
    "row squares": (scenarios.row_squares, [], {}),
    "promotion": (scenarios.promotion, [], {}),
}


def run(name, device):
    scenario, args, kwargs = SCENARIOS[name]
    scenarios.assert_same_as_on_cpu(scenario, device, *args, **kwargs)


def failures_on(device):
    failed = []
    for name in SCENARIOS:
        print(name, flush=True)
        try:
            run(name, device)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    return failed


if __name__ == "__main__":
    failed = failures_on(devices.start(sys.argv[1]))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
