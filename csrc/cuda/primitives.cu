#include <cub/device/device_merge_sort.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <stdexcept>

#include "cuda/primitives.h"

namespace dynemb::cuda {
namespace {

// CUB takes two calls. The first, without memory, only says how much the second needs.
template <class Call>
void run_cub(const char* what, const Context& on, const Call& call) {
  size_t bytes = 0;
  check(call(nullptr, bytes), what);
  check(call(on.allocate<char>(bytes + 1), bytes), what);
}

struct Lower {
  __host__ __device__ bool operator()(const ListItem& a, const ListItem& b) const {
    return a.list != b.list ? a.list < b.list : a.entry < b.entry;
  }
};

}  // namespace

void check_positions(int64_t n) {
  if (n >= INT32_MAX) {
    throw std::length_error("on a GPU, one call takes at most 2,147,483,646 keys of all tables");
  }
}

uint32_t* allocate_flags(int64_t n, const Context& on) {
  check_positions(n);
  uint32_t* flags = on.allocate<uint32_t>(n + 1);
  on.zero(flags + n, 1);
  return flags;
}

void count_flags(uint32_t* flags, int64_t n, const Context& on) {
  run_cub("a scan", on, [&](void* memory, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(memory, bytes, flags, flags, static_cast<int>(n + 1),
                                         on.stream());
  });
}

const uint32_t* sort_by_key(const uint32_t* keys, const uint32_t* values, uint32_t* sorted_values,
                            int64_t n, int64_t highest, const Context& on) {
  if (n == 0) return nullptr;
  check_positions(n);
  check_positions(highest);
  int bits = 1;
  while (highest >> bits != 0) ++bits;
  uint32_t* sorted_keys = on.allocate<uint32_t>(n);
  run_cub("a sort", on, [&](void* memory, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(memory, bytes, keys, sorted_keys, values, sorted_values,
                                           static_cast<int>(n), 0, bits, on.stream());
  });
  return sorted_keys;
}

void sort_lists(ListItem* items, int64_t n, const Context& on) {
  if (n < 2) return;
  check_positions(n);
  run_cub("a sort", on, [&](void* memory, size_t& bytes) {
    return cub::DeviceMergeSort::SortKeys(memory, bytes, items, static_cast<int>(n), Lower{},
                                          on.stream());
  });
}

}  // namespace dynemb::cuda
