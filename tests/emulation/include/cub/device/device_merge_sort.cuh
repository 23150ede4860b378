#pragma once

#include <cuda_runtime.h>

namespace cub {

struct DeviceMergeSort {
  template <class Key, class Less>
  static cudaError_t SortKeys(void* storage, size_t& bytes, Key* keys, int64_t n, Less less,
                              cudaStream_t stream = nullptr) {
    const auto work = [=] {
      emulator::merge_sort(keys, sizeof(Key), n, &less, [](auto* order, auto* a, auto* b) -> bool {
        Less copy = *static_cast<const Less*>(order);
        return copy(*static_cast<const Key*>(a), *static_cast<const Key*>(b));
      });
    };
    return emulator::library_call(storage, bytes, n, stream, emulator::closure(work));
  }
};

}  // namespace cub
