#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/launch.h"

namespace dynemb::cuda {
namespace {

// A copy from pageable memory may wait for the stream, and a launch's parameters never do. So the
// host's descriptions of tables travel as parameters, of which a launch takes 4 KB.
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

Context::Context(int device, uintptr_t stream, Allocator allocator)
    : stream_(reinterpret_cast<cudaStream_t>(stream)), allocator_(std::move(allocator)) {
  // torch has made it current too, but a new thread may have no context until this is called.
  check(cudaSetDevice(device), "choosing the device");
}

void Context::write(void* to, const void* from, size_t bytes) const {
  Parcel parcel{};
  for (size_t at = 0; at < bytes / 8; at += Parcel::kWords) {
    const size_t words = std::min(Parcel::kWords, bytes / 8 - at);
    memcpy(parcel.words, static_cast<const char*>(from) + 8 * at, 8 * words);
    launch(unpack, 1, *this, parcel, static_cast<uint64_t*>(to) + at, static_cast<int>(words));
  }
}

void Context::read(void* to, const void* from, size_t bytes) const {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_), "a copy to the host");
  check(cudaStreamSynchronize(stream_), "earlier work of the stream");
}

}  // namespace dynemb::cuda
