#pragma once

#include <cuda_runtime.h>

namespace cub {

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* storage, size_t& bytes, const Key* keys, Key* sorted_keys,
                               const Value* values, Value* sorted_values, int64_t n,
                               int begin_bit = 0, int end_bit = sizeof(Key) * 8,
                               cudaStream_t stream = nullptr) {
    static_assert(std::is_integral_v<Key>);
    const auto work = [=] {
      emulator::radix_sort(keys, sorted_keys, sizeof(Key), std::is_signed_v<Key>, values,
                           sorted_values, sizeof(Value), n, begin_bit, end_bit);
    };
    return emulator::library_call(storage, bytes, n, stream, emulator::closure(work));
  }
};

}  // namespace cub
