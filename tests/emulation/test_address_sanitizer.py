"""AddressSanitizer also sees the kernels' stacks and the host code's own memory."""

import os
import subprocess
import sys

from tests.emulation import build

OVERRUN = """
import sys, torch
from pathlib import Path
from megatron_dynemb.kernels import library
from tests.emulation import device
keys = torch.zeros(3, dtype=torch.int64, device=device.install(Path(sys.argv[1])))
library.run(keys.device, library.native.owners, keys.data_ptr(), 4, 2, keys.data_ptr())
keys.cpu()
"""


def sanitized(*arguments):
    def path_of(library):
        return subprocess.check_output(["g++", f"-print-file-name={library}"], text=True).strip()

    # Python does not link the C++ runtime, whose exceptions the sanitizer must find at its start.
    preload = " ".join(map(path_of, ["libasan.so", "libstdc++.so"]))
    environment = os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, *arguments, build.module(build.SANITIZED)]
    return subprocess.run(
        command, cwd=build.ROOT, env=environment, capture_output=True, text=True, timeout=280
    )


def test_every_scenario_is_clean(emulated):
    done = sanitized("-m", "tests.emulation.isolated")
    assert done.returncode == 0, done.stderr


def test_one_element_past_a_tensor_is_reported(emulated):
    assert "heap-buffer-overflow" in sanitized("-c", OVERRUN).stderr
