#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/launch.h"

namespace dynemb::cuda {
namespace {

// The description of a few tables travels as the parameters of a launch, which takes 4 KB of them.
// That costs the host less than pinned memory does, and unlike a pageable copy it never waits.
struct Parcel {
  static constexpr size_t kWords = 500;
  uint64_t words[kWords];
};

__global__ void unpack(const __grid_constant__ Parcel parcel, uint64_t* to, int words) {
  for (int i = threadIdx.x; i < words; i += kThreads) to[i] = parcel.words[i];
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed in ") + what + ": " +
                           cudaGetErrorString(status));
}

Context::Context(int device, uintptr_t stream, Allocator allocator, Uploader uploader)
    : stream_(reinterpret_cast<cudaStream_t>(stream)),
      allocator_(std::move(allocator)),
      uploader_(std::move(uploader)) {
  // torch has made it current too, but a new thread may have no context until this is called.
  check(cudaSetDevice(device), "choosing the device");
}

const void* Context::write(const void* from, size_t bytes) const {
  if (bytes == 0) return nullptr;
  if (bytes > sizeof(Parcel)) {
    return reinterpret_cast<const void*>(uploader_(reinterpret_cast<uintptr_t>(from), bytes));
  }
  Parcel parcel{};
  memcpy(parcel.words, from, bytes);
  uint64_t* to = allocate<uint64_t>(bytes / 8);
  launch(unpack, 1, *this, parcel, to, static_cast<int>(bytes / 8));
  return to;
}

void Context::read(void* to, const void* from, size_t bytes) const {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_), "a copy to the host");
  check(cudaStreamSynchronize(stream_), "earlier work of the stream");
}

}  // namespace dynemb::cuda
