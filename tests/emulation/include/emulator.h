// What the stand-ins for CUDA's headers call. tests/emulation/runtime defines it.
#pragma once

#include <cstddef>
#include <cstdint>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInvalidDevice = 101,
  cudaErrorLaunchFailure = 719,
};

using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  struct cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

// The scheduler sets these at every switch.
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

// A lambda whose captures are copied bytewise, as a kernel's parameters are.
struct Closure {
  const void* captures;
  size_t bytes;
  void (*call)(const void* captures);
};

template <class Lambda>
Closure closure(const Lambda& lambda) {
  static_assert(__is_trivially_copyable(Lambda));
  return {&lambda, sizeof(Lambda), [](const void* self) { (*static_cast<const Lambda*>(self))(); }};
}

cudaError_t launch(const cudaLaunchConfig_t& config, Closure thread, size_t parameter_bytes);

// CUB's protocol: without storage it only sets `bytes`. `work` runs once, with unchecked accesses.
cudaError_t library_call(void* storage, size_t& bytes, int64_t items, cudaStream_t stream,
                         Closure work);
void require_device_memory(const void* address, size_t bytes);
void radix_sort(const void* keys, void* sorted_keys, size_t key_bytes, bool is_signed,
                const void* values, void* sorted_values, size_t value_bytes, int64_t n,
                int begin_bit, int end_bit);
void merge_sort(void* keys, size_t key_bytes, int64_t n, const void* order,
                bool (*less)(const void* order, const void* a, const void* b));

enum class Primitive { kSync, kShuffle, kMatch, kMax };

// Waits for the lanes of `mask`. `source` is the lane that a shuffle reads.
uint64_t meet(Primitive primitive, unsigned mask, uint64_t value = 0, int source = 0);
unsigned converged_lanes();
// Lets other threads run, then checks the address.
void before_atomic(const void* address, size_t bytes);

}  // namespace emulator
