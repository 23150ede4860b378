"""Measures each phase of a step: its time, and in another step its launches and waits."""

import importlib
import itertools
import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tools.bench.sides import Phases

_WAITS = {"cudaStreamSynchronize", "cudaEventSynchronize", "cudaDeviceSynchronize"}


def milliseconds(phases: Phases, device: torch.device) -> dict[str, float]:
    """Of each phase. Events also count the time for which the GPU waits for the host."""

    def mark() -> Any:
        if device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    wait = torch.get_device_module(device).synchronize
    wait()
    marks = [("", mark())] + [(name, mark()) for name in phases]
    wait()
    laps: dict[str, float] = defaultdict(float)
    for (_, start), (name, end) in itertools.pairwise(marks):
        laps[name] += start.elapsed_time(end) if device.type == "cuda" else 1000 * (end - start)
    return laps


@dataclass
class Activity:
    launches: int = 0
    """Of kernels, copies and fills. Emulation sees only our own kernels and CUB's calls."""
    waits: int = 0
    kernel_us: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Activity") -> None:
        self.launches += other.launches
        self.waits += other.waits
        self.kernel_us.update(other.kernel_us)


def activities(phases: Phases, device: torch.device) -> dict[str, Activity]:
    """Of each phase. The profiler slows launches even after it has stopped: time nothing later."""
    listen = _profiled if device.type == "cuda" else _emulated
    own_waits = listen(lambda: None)[1].waits  # the profiler waits for the GPU as it stops
    found: dict[str, Activity] = defaultdict(Activity)
    while True:
        name, activity = listen(lambda: next(phases, None))
        if name is None:
            return found
        activity.waits -= own_waits
        found[name].add(activity)


def activity_of(trace: dict[str, Any]) -> Activity:
    """From a trace that torch's profiler has exported."""
    activity = Activity()
    for event in trace["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            activity.launches += 1
            activity.kernel_us[event["name"]] += event["dur"]
        activity.waits += event.get("cat") == "cuda_runtime" and event["name"] in _WAITS
    return activity


def _profiled(work: Callable[[], str | None]) -> tuple[str | None, Activity]:
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
        result = work()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        return result, activity_of(json.loads(Path(folder, "trace.json").read_bytes()))


def _emulated(work: Callable[[], str | None]) -> tuple[str | None, Activity]:
    emulation = importlib.import_module("tests.emulation.device")
    with emulation.launches() as launches, emulation.waits() as waits:
        result = work()
    return result, Activity(len(launches), len(waits))
