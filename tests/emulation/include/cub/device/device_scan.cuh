#pragma once

#include <cuda_runtime.h>

namespace cub {

struct DeviceScan {
  template <class In, class Out>
  static cudaError_t ExclusiveSum(void* storage, size_t& bytes, In* in, Out* out, int64_t n,
                                  cudaStream_t stream = nullptr) {
    const auto work = [=] {
      emulator::require_device_memory(in, n * sizeof(In));
      emulator::require_device_memory(out, n * sizeof(Out));
      std::remove_const_t<In> sum = 0;  // CUB adds in the type of the input
      for (int64_t i = 0; i < n; ++i) {
        const In value = in[i];
        out[i] = sum;
        sum += value;
      }
    };
    return emulator::library_call(storage, bytes, n, stream, emulator::closure(work));
  }
};

}  // namespace cub
