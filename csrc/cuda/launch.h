// How a CUDA kernel runs. A kernel is a function of one item, such as an id or a row, and one
// launch covers the items of all tables. Threads share work only within a warp.
#pragma once

#include <stdexcept>
#include <vector>

#include "cuda/context.h"

namespace dynemb::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;  // in a block

__host__ __device__ inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
__host__ __device__ inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
__host__ __device__ inline int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }

// The threads that work on one item: a warp, or an aligned part of one.
struct Team {
  int lane, size;
  unsigned mask;

  __device__ void sync() const { __syncwarp(mask); }

  template <class T>
  __device__ T from_first(T x) const {
    return __shfl_sync(mask, x, 0, size);
  }

  // Every lane gets the same bits.
  template <class T>
  __device__ T sum(T x) const {
    for (int step = size / 2; step > 0; step /= 2) x += __shfl_xor_sync(mask, x, step, size);
    return x;
  }
};

// The size of a team with a thread for each piece of an item, as far as a warp goes.
inline int team_for(int64_t pieces) {
  int size = 1;
  while (size < kWarp && size < pieces) size *= 2;
  return size;
}

// The lanes that are here with the same counter. Being active together is not enough: nothing stops
// the compiler from giving two calls one copy of the code.
__device__ inline unsigned lanes_at(const Count* counter) {
  return __match_any_sync(__activemask(), reinterpret_cast<Count>(counter));
}

// Adds 1 to a counter and gives its old value, with one atomic for a warp.
__device__ inline int64_t take_ticket(Count* counter) {
  const unsigned active = lanes_at(counter), lane = threadIdx.x % kWarp;
  const unsigned before = __popc(active & ((1U << lane) - 1));
  const Count first = before == 0 ? atomicAdd(counter, static_cast<Count>(__popc(active))) : 0;
  return __shfl_sync(active, first, __ffs(active) - 1) + before;
}

__device__ inline int64_t take_ticket(int64_t* counter) {
  return take_ticket(reinterpret_cast<Count*>(counter));
}

// These two spare the atomic where it would change nothing.
__device__ inline void keep_highest(int64_t* highest, int64_t value) {
  if (value > *highest)
    atomicMax(reinterpret_cast<long long*>(highest), static_cast<long long>(value));
}

__device__ inline void keep_lowest(int64_t* lowest, int64_t value) {
  if (value < *lowest)
    atomicMin(reinterpret_cast<long long*>(lowest), static_cast<long long>(value));
}

__device__ inline void raise_to(Count* most, unsigned value) {
  const unsigned active = lanes_at(most), highest = __reduce_max_sync(active, value);
  if (static_cast<int>(threadIdx.x % kWarp) == __ffs(active) - 1) atomicMax(most, Count{highest});
}

// The first i in [0, n) that fails a test which all before it pass, or n.
template <class Test>
__device__ int64_t first_that_fails(int64_t n, const Test& test) {
  int64_t low = 0;
  while (low < n) {
    const int64_t middle = (low + n) / 2;
    if (test(middle)) {
      low = middle + 1;
    } else {
      n = middle;
    }
  }
  return low;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, const Context& on,
            const Arguments&... arguments) {
  if (blocks == 0) return;  // CUDA refuses an empty grid
  if (blocks > INT32_MAX) throw std::length_error("too much work for one CUDA launch");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = on.stream();
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "a launch");
}

template <class Body>
__device__ void run_item(int64_t block, int64_t items, int team_size, const Body& body) {
  const int thread = threadIdx.x, shift = __ffs(team_size) - 1, lane = thread & (team_size - 1);
  const int64_t item = (block * kThreads + thread) >> shift;
  const unsigned mask = (0xffffffffU >> (kWarp - team_size)) << (thread % kWarp - lane);
  if (item < items) body(item, Team{lane, team_size, mask});
}

template <class Body>
__global__ void __launch_bounds__(kThreads) run_items(int64_t items, int team_size, Body body) {
  run_item(blockIdx.x, items, team_size, body);
}

// Runs body(i, team) for each i below n.
template <class Body>
void for_each(int64_t n, int team_size, const Context& on, const Body& body) {
  launch(run_items<Body>, divide_up(n * team_size, kThreads), on, n, team_size, body);
}

template <class Body>
__global__ void __launch_bounds__(kThreads) run_threads(int64_t items, Body body) {
  const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (item < items) body(item);
}

// Runs body(i) on one thread for each i below n.
template <class Body>
void for_each(int64_t n, const Context& on, const Body& body) {
  launch(run_threads<Body>, divide_up(n, kThreads), on, n, body);
}

template <class Job>
struct Scheduled {
  Job job;
  int64_t items, first_block;
  int team_size;
};

template <class Job, class Body>
__global__ void __launch_bounds__(kThreads)
    run_jobs(const Scheduled<Job>* __restrict__ jobs, int64_t count, Body body) {
  const int64_t block = blockIdx.x;
  const Scheduled<Job>& mine =
      jobs[first_that_fails(count, [&](int64_t j) { return jobs[j].first_block <= block; }) - 1];
  run_item(block - mine.first_block, mine.items, mine.team_size,
           [&](int64_t item, Team team) { body(mine.job, item, team); });
}

// Jobs, such as one for each table, that run in one launch whatever their widths and types. A block
// belongs to one job, so branches on a job's options never split a warp.
template <class Job>
class Batch {
 public:
  explicit Batch(const Context& on) : on_(on) {}

  void add(const Job& job, int64_t items, int team_size = 1) {
    if (items == 0) return;
    jobs_.push_back({job, items, blocks_, team_size});
    blocks_ += divide_up(items * team_size, kThreads);
  }

  // After this, `run` allocates nothing.
  void prepare() {
    if (uploaded_ == nullptr) uploaded_ = on_.upload(jobs_);
  }

  // Runs body(job, i, team) for each item i of each job.
  template <class Body>
  void run(const Body& body) {
    prepare();
    launch(run_jobs<Job, Body>, blocks_, on_, uploaded_, static_cast<int64_t>(jobs_.size()), body);
  }

 private:
  const Context& on_;
  std::vector<Scheduled<Job>> jobs_;
  const Scheduled<Job>* uploaded_ = nullptr;
  int64_t blocks_ = 0;
};

}  // namespace dynemb::cuda
