// What the parts of the emulator share. One task runs at a time, under `device_lock`.
#pragma once

#include <mutex>

#include "emulator.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace emulator {

// What this host thread is running, which decides the memory that it may touch.
enum class Mode { kHost, kKernel, kLibrary };
[[gnu::tls_model("initial-exec")]] inline thread_local Mode mode = Mode::kHost;

inline std::mutex device_lock;
inline uint64_t random_state = 0;

inline uint32_t random_below(uint32_t count) {
  random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL;
  return (random_state >> 32) * count >> 32;
}

struct Range {
  uintptr_t begin = 0, end = 0;

  bool holds(const void* address, size_t bytes) const {
    const auto first = reinterpret_cast<uintptr_t>(address);
    return begin <= first && first < end && bytes <= end - first;
  }
};

// ---- api.cpp ----

// Keeps the first fault until it is reported. `code` is the instruction to blame, or null.
[[gnu::format(printf, 2, 3)]] void fault(const void* code, const char* format, ...);

// ---- fibers.cpp ----

struct Fiber;
extern Range stacks;
// The fiber will call `entry`, which never returns.
Fiber* new_fiber(void (*entry)());
// Null stands for the host thread's own stack.
void switch_fibers(Fiber* from, Fiber* to);
void forget_fibers();

// ---- warps.cpp ----

extern Range parameters;
void run_grid(dim3 grid, dim3 block, Closure thread);
void yield();
[[noreturn]] void abandon_grid();

// ---- accesses.cpp ----

enum class Space { kPageable, kPinned, kDevice };
Space space_of(const void* address, size_t bytes);

}  // namespace emulator
