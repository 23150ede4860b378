// The part of CUDA that the kernels use, for a host compiler.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

// So that a fault names the kernel's line, and calls in two places stay apart.
#define IN_PLACE [[gnu::always_inline]] inline

enum cudaMemcpyKind {
  cudaMemcpyDeviceToHost = 2,
  cudaMemcpyDeviceToDevice = 3,
};

cudaError_t cudaSetDevice(int device);
cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
const char* cudaGetErrorString(cudaError_t error);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  return [&](Parameters... parameters) {
    size_t bytes = 0;
    ((bytes += -bytes % alignof(Parameters) + sizeof(Parameters)), ...);
    return emulator::launch(*config, emulator::closure([=] { kernel(parameters...); }), bytes);
  }(arguments...);
}

namespace emulator {

// Uninstrumented, so that no switch falls between the read and the write.
template <class T, class Change>
[[gnu::no_sanitize_thread, gnu::noinline]] T atomically(T* address, Change change) {
  before_atomic(address, sizeof(T));
  const T old = *address;
  *address = change(old);
  return old;
}

template <class T>
uint64_t to_bits(T value) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) >= 4, "CUDA has no overload for this type");
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  return bits;
}

template <class T>
IN_PLACE T shuffle(unsigned mask, T value, int source) {
  const uint64_t bits = meet(Primitive::kShuffle, mask, to_bits(value), source);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

inline int lane() { return threadIdx.x % 32; }

}  // namespace emulator

#define EMULATED_ATOMIC(name, T, result, ...)                                        \
  inline T name(T* address, __VA_ARGS__) {                                           \
    return emulator::atomically(                                                     \
        address, [=](T old) __attribute__((no_sanitize_thread)) { return result; }); \
  }
#define EMULATED_ORDERING_ATOMICS(T)                                \
  EMULATED_ATOMIC(atomicMax, T, old < value ? value : old, T value) \
  EMULATED_ATOMIC(atomicMin, T, old > value ? value : old, T value)
#define EMULATED_ATOMICS(T)                                     \
  EMULATED_ORDERING_ATOMICS(T)                                  \
  EMULATED_ATOMIC(atomicAdd, T, old + uint64_t(value), T value) \
  EMULATED_ATOMIC(atomicCAS, T, old == expected ? value : old, T expected, T value)

// The overloads that CUDA has, and no others.
EMULATED_ATOMICS(int)
EMULATED_ATOMICS(unsigned)
EMULATED_ATOMICS(unsigned long long)
EMULATED_ORDERING_ATOMICS(long long)
EMULATED_ATOMIC(atomicSub, int, old - unsigned(value), int value)
EMULATED_ATOMIC(atomicSub, unsigned, old - value, unsigned value)

IN_PLACE void __syncwarp(unsigned mask = ~0U) { emulator::meet(emulator::Primitive::kSync, mask); }

template <class T>
IN_PLACE T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}

template <class T>
IN_PLACE T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = 32) {
  const int lane = emulator::lane(), source = lane ^ flipped;
  return emulator::shuffle(mask, value, source / width > lane / width ? lane : source);
}

template <class T>
IN_PLACE unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::meet(emulator::Primitive::kMatch, mask, emulator::to_bits(value));
}

IN_PLACE unsigned __ballot_sync(unsigned mask, bool vote) {
  const unsigned alike = __match_any_sync(mask, int{vote});
  return vote ? alike : mask & ~alike;
}

IN_PLACE int __reduce_max_sync(unsigned mask, int value) {
  return emulator::meet(emulator::Primitive::kMax, mask, value);
}

IN_PLACE unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  return emulator::meet(emulator::Primitive::kMax, mask, value);
}

IN_PLACE unsigned __activemask() { return emulator::converged_lanes(); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
