// Where one call runs: torch's current device and stream, with scratch memory from its allocator.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <functional>
#include <type_traits>
#include <vector>

namespace dynemb::cuda {

// Throws unless a call of the CUDA runtime has succeeded.
void check(cudaError_t status, const char* what);

class Context {
 public:
  // Gives device memory that stays valid for all the work that this call puts on the stream.
  using Allocator = std::function<uintptr_t(int64_t bytes)>;

  // Gives such memory with a copy of the host's bytes, by way of pinned memory. It does not wait.
  using Uploader = std::function<uintptr_t(uintptr_t from, int64_t bytes)>;

  Context(int device, uintptr_t stream, Allocator allocator, Uploader uploader);

  cudaStream_t stream() const { return stream_; }

  template <class T>
  T* allocate(int64_t n) const {
    return n == 0 ? nullptr : reinterpret_cast<T*>(allocator_(n * sizeof(T)));
  }

  template <class T>
  T* zero(T* memory, int64_t n) const {
    if (n != 0) check(cudaMemsetAsync(memory, 0, n * sizeof(T), stream_), "zeroing");
    return memory;
  }

  template <class T>
  T* zeros(int64_t n) const {
    return zero(allocate<T>(n), n);
  }

  template <class T>
  void copy(T* to, const T* from, int64_t n) const {
    if (n == 0) return;
    check(cudaMemcpyAsync(to, from, n * sizeof(T), cudaMemcpyDeviceToDevice, stream_), "a copy");
  }

  // A copy on the device, in one launch or one transfer. It does not wait.
  template <class T>
  const T* upload(const std::vector<T>& items) const {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) % 8 == 0);
    return static_cast<const T*>(write(items.data(), items.size() * sizeof(T)));
  }

  // A copy on the host. This is the only way in which a kernel's caller waits for the device.
  template <class T>
  std::vector<T> download(const T* memory, int64_t n) const {
    std::vector<T> items(n);
    if (n != 0) read(items.data(), memory, n * sizeof(T));
    return items;
  }

 private:
  const void* write(const void* from, size_t bytes) const;
  void read(void* to, const void* from, size_t bytes) const;

  cudaStream_t stream_;
  Allocator allocator_;
  Uploader uploader_;
};

using Count = unsigned long long;  // the 64-bit type of CUDA's atomics

// Numbers that kernels leave for the host. They start at 0, and one wait fetches them all.
class Report {
 public:
  Report(int64_t size, const Context& on) : on_(on), size_(size), numbers_(on.zeros<Count>(size)) {}

  // Room for n of the numbers.
  Count* take(int64_t n) { return numbers_ + (taken_ += n) - n; }
  void wait() { values_ = on_.download(numbers_, size_); }
  int64_t operator[](const Count* number) const { return values_.at(number - numbers_); }
  std::vector<int64_t> values(const Count* first, int64_t n) const {
    return {values_.begin() + (first - numbers_), values_.begin() + (first - numbers_) + n};
  }

 private:
  const Context& on_;
  int64_t size_, taken_ = 0;
  Count* numbers_;
  std::vector<Count> values_;
};

}  // namespace dynemb::cuda
