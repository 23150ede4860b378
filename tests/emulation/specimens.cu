// Small kernels, right and wrong, with which the emulator is tested.
#include <cuda_runtime.h>

#include <string_view>

namespace {

struct alignas(16) Quad {
  int values[4];
};

template <class Body>
__global__ void each_thread(Body body) {
  body(blockIdx.x * blockDim.x + threadIdx.x);
}

cudaError_t launch(std::string_view name, int* data, cudaLaunchConfig_t config) {
  cudaError_t result = cudaErrorInvalidDevice;
  const auto on = [&](std::string_view wanted, auto body) {
    if (name == wanted) result = cudaLaunchKernelEx(&config, each_thread<decltype(body)>, body);
  };
  on("count", [=] __device__(int) { atomicAdd(data, 1); });
  on("racy count", [=] __device__(int) { ++*data; });
  on("arrival", [=] __device__(int i) { data[1 + i] = atomicAdd(data, 1); });
  on("increment", [=] __device__(int i) { ++data[i]; });
  on("quads", [=] __device__(int i) { reinterpret_cast<Quad*>(data)[i] = Quad{{i, i, i, i}}; });
  on("sum of 8", [=] __device__(int i) {
    const unsigned mask = 0xffU << (i & 24);
    int sum = i;
    for (int step = 1; step < 8; step *= 2) sum += __shfl_xor_sync(mask, sum, step, 8);
    data[i] = sum;
  });
  on("third of 8", [=] __device__(int i) { data[i] = __shfl_sync(~0U, i, 2, 8); });
  on("match", [=] __device__(int i) { data[i] = __match_any_sync(~0U, i % 32 / 4); });
  on("max", [=] __device__(int i) { data[i] = __reduce_max_sync(~0U, -1 - i); });
  on("outside its mask", [=] __device__(int) { __syncwarp(1); });
  on("source outside", [=] __device__(int i) { __shfl_sync(0xffffU << (i & 16), i, 0); });
  on("source exited", [=] __device__(int i) { i % 32 && __shfl_sync(~0U, i, 0); });
  on("masks differ", [=] __device__(int i) { __syncwarp(i % 32 ? ~0U : 3); });
  struct {
    int values[1024];
  } large{};
  on("large parameters", [=] __device__(int i) { data[i] = large.values[i]; });
  if (name == "host reads") result = *data == 1 ? cudaSuccess : cudaStreamSynchronize(nullptr);
  return result;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const char* specimen(const char* name, int* data,
                                                                       int blocks, int threads,
                                                                       cudaStream_t stream) {
  const cudaError_t error = launch(name, data, {dim3(blocks), dim3(threads), 0, stream});
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
