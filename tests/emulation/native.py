"""Joins a library that `build` made to the emulated device's streams and memory."""

import ctypes
import functools
import importlib.util
import re
import subprocess
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int64, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

from tests.emulation import memory, streams


class DeviceError(RuntimeError):
    """A kernel did what CUDA forbids, or leaves undefined."""


class Launch(NamedTuple):
    stream: streams.Stream
    parameter_bytes: int
    threads: int
    """0 for a call of CUB."""


class Library:
    def __init__(self, path):
        self.path = path
        self.exports = ctypes.CDLL(str(path))
        self.exports.emulator_run.argtypes = [c_void_p]
        self.exports.emulator_run.restype = c_char_p
        self._callbacks = (
            CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_int64)(self._enqueue),
            CFUNCTYPE(c_void_p, c_void_p)(self._synchronize),
        )
        self.exports.emulator_connect(*self._callbacks)
        set_block = self.exports.emulator_set_block
        set_block.argtypes = [c_size_t, c_size_t, c_bool]
        memory.watch(set_block)

    @functools.cached_property
    def module(self):
        spec = importlib.util.spec_from_file_location("_cuda", self.path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def shuffle(self, seed):
        """Picks the order in which threads run from here on."""
        self.exports.emulator_seed(c_uint64(seed))

    def _enqueue(self, handle, task, parameter_bytes, threads):
        stream = streams.stream_of(handle or 0)
        streams.note("operations", "kernel" if parameter_bytes >= 0 else "copy or fill")
        if parameter_bytes >= 0:
            streams.note("launches", Launch(stream, parameter_bytes, threads))
        stream.enqueue(functools.partial(self._run, task))

    def _run(self, task):
        if fault := self.exports.emulator_run(task):
            raise DeviceError(re.sub(r"at \+(0x\w+)", self._place, fault.decode()))

    def _place(self, match):
        command = ["addr2line", "--inlines", "--basenames", "-e", self.path, match[1]]
        lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        return "at " + ", from ".join(line.split()[0] for line in lines)

    def _synchronize(self, handle):
        try:
            streams.stream_of(handle or 0).synchronize("cudaStreamSynchronize")
        except Exception as error:  # it cannot pass through C, so it becomes CUDA's error
            self._message = ctypes.create_string_buffer(str(error).encode())
            return ctypes.addressof(self._message)
        return None


load = functools.cache(Library)
