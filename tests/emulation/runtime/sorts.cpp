// CUB's sorts. They work on bytes, so that no file of kernels has to compile one.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "runtime.h"

namespace emulator {
namespace {

void permute(const void* items, void* out, size_t bytes, const std::vector<int64_t>& order) {
  const char* first = static_cast<const char*>(items);
  const std::vector<char> copy(first, first + order.size() * bytes);
  for (size_t i = 0; i < order.size(); ++i) {
    memcpy(static_cast<char*>(out) + i * bytes, &copy[order[i] * bytes], bytes);
  }
}

void require(bool condition, const char* otherwise) {
  if (condition) return;
  fault(nullptr, "%s", otherwise);
  throw cudaErrorLaunchFailure;
}

}  // namespace

void radix_sort(const void* keys, void* sorted_keys, size_t key_bytes, bool is_signed,
                const void* values, void* sorted_values, size_t value_bytes, int64_t n,
                int begin_bit, int end_bit) {
  const int bits = key_bytes * 8;
  require(0 <= begin_bit && begin_bit <= end_bit && end_bit <= bits, "a sort of bad bits");
  const std::pair<const void*, size_t> arrays[] = {{keys, n * key_bytes},
                                                   {sorted_keys, n * key_bytes},
                                                   {values, n * value_bytes},
                                                   {sorted_values, n * value_bytes}};
  for (const auto& a : arrays) {
    require_device_memory(a.first, a.second);
    const auto begin = reinterpret_cast<uintptr_t>(a.first);
    for (const auto& b : arrays) {
      require(&a == &b || !Range{begin, begin + a.second}.holds(b.first, 1),
              "the arrays of a radix sort overlap");
    }
  }
  std::vector<uint64_t> digits(n);
  for (int64_t i = 0; i < n && begin_bit < end_bit; ++i) {
    memcpy(&digits[i], static_cast<const char*>(keys) + i * key_bytes, key_bytes);
    digits[i] ^= uint64_t{is_signed} << (bits - 1);
    digits[i] = digits[i] << (64 - end_bit) >> (64 - end_bit + begin_bit);
  }
  std::vector<int64_t> order(n);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return digits[a] != digits[b] ? digits[a] < digits[b] : a < b;
  });
  permute(keys, sorted_keys, key_bytes, order);
  permute(values, sorted_values, value_bytes, order);
}

void merge_sort(void* keys, size_t key_bytes, int64_t n, const void* rule,
                bool (*less)(const void* rule, const void* a, const void* b)) {
  require_device_memory(keys, n * key_bytes);
  std::vector<int64_t> order(n);
  std::iota(order.rbegin(), order.rend(), 0);  // CUB does not promise that this sort is stable
  const char* first = static_cast<const char*>(keys);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return less(rule, first + a * key_bytes, first + b * key_bytes);
  });
  permute(keys, keys, key_bytes, order);
}

}  // namespace emulator
