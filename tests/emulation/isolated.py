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

from tests.emulation import device, smoke


def fate(library, mutant, scenario):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(120)
        ctypes.c_int.in_dll(ctypes.CDLL(library), "mutant").value = mutant
        try:
            smoke.run(scenario, device.install())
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
    for name in [] if sys.argv[2:] else smoke.SCENARIOS:  # torch cannot fork after a backward
        smoke.run(name, device.install())
    for argument in sys.argv[2:]:
        mutant, scenario = argument.split(":")
        print(fate(sys.argv[1], int(mutant), scenario), flush=True)
