"""A job of two `torchrun` nodes with two ranks each, on loopback. This file is also its script."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import megatron_dynemb as de
from tests import devices

LAYOUTS = [
    (de.TableRowWise(), de.TableRowWise()),
    (de.RowWise(group_size=2), de.TableRowWise(group_size=2)),
]


def main(folder, device_name):
    device = devices.start(device_name, int(os.environ["RANK"]))
    dist.init_process_group(devices.backend(device_name, 4), timeout=timedelta(seconds=120))
    with devices.under_test(device):
        train(folder)
    dist.barrier()
    dist.destroy_process_group()


def train(folder):
    from tests import workload  # its constants must be made on the device

    tables = workload.make_tables(shardings=LAYOUTS[0])
    de.shard(workload.Model(tables))
    for table in tables.values():
        table.write(torch.arange(50), torch.ones(50, table.dim))
    held = [name for name, table in tables.items() if table.stats(local=True).rows]
    results = [workload.train(shardings=layout, uneven=True) for layout in LAYOUTS]
    (folder / f"{dist.get_rank()}.pickle").write_bytes(devices.dumps((held, results)))


def run_nodes(folder):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
    with contextlib.ExitStack() as stack:
        log, nodes = stack.enter_context((folder / "log").open("w")), []
        for node in range(2):
            command = [*torchrun, f"--node-rank={node}", __file__, folder, devices.current().type]
            nodes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            stack.enter_context(nodes[-1])
            stack.callback(nodes[-1].terminate)  # torchrun then ends its ranks
        for process in nodes:
            assert process.wait(240) == 0, (folder / "log").read_text()
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(4)]


def test_tables_find_their_hosts_and_replicas_reach_the_oracle(tmp_path):
    from tests import workload

    held, results = zip(*run_nodes(tmp_path), strict=True)
    assert held == (["items"], ["items"], ["tags"], ["tags"])
    for of_one_layout in zip(*results, strict=True):
        workload.assert_matches(of_one_layout, workload.expected())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
