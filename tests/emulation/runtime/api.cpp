// CUDA's runtime calls. Each becomes a task, which Python's streams queue and later hand back.
#include <cuda_runtime.h>

#include <cstdarg>
#include <cstdio>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "runtime.h"

extern "C" [[gnu::visibility("hidden")]] char __ehdr_start;

namespace emulator {
namespace {

using Task = std::function<void()>;
constexpr int64_t kNoLaunch = -1;  // in place of the bytes of parameters

void (*enqueue_on)(cudaStream_t stream, Task* task, int64_t parameter_bytes, int64_t threads);
const char* (*synchronize)(cudaStream_t stream);  // gives the fault of a task, or null

std::string first_fault;
thread_local std::string reported;

const char* take_fault() {
  reported = std::exchange(first_fault, "");
  return reported.empty() ? nullptr : reported.c_str();
}

cudaError_t host_fault() {
  const std::lock_guard lock(device_lock);
  return take_fault() ? cudaErrorLaunchFailure : cudaSuccess;
}

cudaError_t enqueue(cudaStream_t stream, int64_t parameter_bytes, Task task, int64_t threads = 0) {
  if (const cudaError_t error = host_fault()) return error;
  enqueue_on(stream, new Task(std::move(task)), parameter_bytes, threads);
  return cudaSuccess;
}

Space locked_space_of(const void* address, size_t bytes) {
  const std::lock_guard lock(device_lock);
  return space_of(address, bytes);
}

class Copy {
 public:
  explicit Copy(Closure closure) : closure_(closure), lines_(closure.bytes / sizeof(Line) + 1) {
    memcpy(lines_.data(), closure.captures, closure.bytes);
  }
  Closure get() const { return {lines_.data(), closure_.bytes, closure_.call}; }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  Closure closure_;
  std::vector<Line> lines_;
};

}  // namespace

void fault(const void* code, const char* format, ...) {
  if (!first_fault.empty()) return;
  char text[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  first_fault = text;
  if (!code) return;
  snprintf(text, sizeof text, " at +%#tx", static_cast<const char*>(code) - &__ehdr_start - 1);
  first_fault += text;
}

cudaError_t launch(const cudaLaunchConfig_t& config, Closure thread, size_t parameter_bytes) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > 1024 || grid.y != 1 ||
      grid.z != 1 || block.y != 1 || block.z != 1 || config.dynamicSmemBytes || config.numAttrs) {
    return cudaErrorInvalidConfiguration;
  }
  if (parameter_bytes > 4096) return cudaErrorInvalidValue;
  const auto run = [grid, block, copy = Copy(thread)] {
    mode = Mode::kKernel;
    run_grid(grid, block, copy.get());
  };
  return enqueue(config.stream, parameter_bytes, run, int64_t{grid.x} * block.x);
}

cudaError_t library_call(void* storage, size_t& bytes, int64_t items, cudaStream_t stream,
                         Closure work) {
  const size_t needed = 255 + 4 * items;
  if (!storage) return bytes = needed, cudaSuccess;
  if (items < 0 || bytes < needed) return cudaErrorInvalidValue;
  return enqueue(stream, work.bytes, [storage, needed, copy = Copy(work)] {
    require_device_memory(storage, needed);
    memset(storage, 0x6d, needed);
    copy.get().call(copy.get().captures);
    memset(storage, 0x6d, needed);
  });
}

EXPORTED void emulator_connect(decltype(enqueue_on) enqueue, decltype(synchronize) wait) {
  enqueue_on = enqueue, synchronize = wait;
}

EXPORTED void emulator_seed(uint64_t seed) { random_state = seed * 0x9e3779b97f4a7c15ULL; }

// Gives the task's fault, or null.
EXPORTED const char* emulator_run(Task* task) {
  const std::lock_guard lock(device_lock);
  mode = Mode::kLibrary;
  try {
    (*task)();
  } catch (cudaError_t) {  // the fault is recorded
  }
  delete task;
  mode = Mode::kHost;
  return take_fault();
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  if (locked_space_of(target, bytes) == Space::kPageable) return cudaErrorInvalidValue;
  return enqueue(stream, kNoLaunch, [=] {
    require_device_memory(target, bytes);
    memset(target, value, bytes);
  });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const bool to_host = kind == cudaMemcpyDeviceToHost;
  if (locked_space_of(source, bytes) != Space::kDevice ||
      (locked_space_of(target, bytes) == Space::kDevice) == to_host) {
    return cudaErrorInvalidValue;
  }
  return enqueue(stream, kNoLaunch, [=] {
    require_device_memory(source, bytes);
    if (!to_host) require_device_memory(target, bytes);
    memcpy(target, source, bytes);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const char* message = synchronize(stream);
  if (!message) return host_fault();
  reported = message;
  return cudaErrorLaunchFailure;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    default:
      return reported.c_str();
  }
}
