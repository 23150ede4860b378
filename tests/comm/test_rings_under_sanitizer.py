"""The rings of shared memory have no data race, by GCC's thread sanitizer."""

import platform
import subprocess
from pathlib import Path

CSRC = Path(__file__).parents[2] / "csrc"
RINGS = CSRC / "cpu" / "rings.cpp"


def run_sanitized(rings, folder):
    program, driver = folder / "rings", Path(__file__).with_name("rings_in_threads.cpp")
    flags = ["-std=c++17", "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{CSRC}"]
    subprocess.run(["c++", *flags, driver, rings, "-o", program], check=True, timeout=300)
    # The sanitizer needs addresses that recent kernels' randomization takes.
    command = ["setarch", platform.machine(), "--addr-no-randomize", program]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def test_every_byte_arrives_without_a_race(tmp_path):
    result = run_sanitized(RINGS, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_sanitizer_would_see_a_count_published_too_early(tmp_path):
    faulty = tmp_path / "rings.cpp"
    faulty.write_text(RINGS.read_text().replace("memory_order_release", "memory_order_relaxed"))
    assert "ThreadSanitizer: data race" in run_sanitized(faulty, tmp_path).stderr
