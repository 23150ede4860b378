// How a CPU kernel runs: on which instruction set, on how many threads, and at which width.
//
// Kernels are plain loops. Each task is inlined into one wrapper per instruction set, where the
// compiler vectorises it. No sum depends on the vector width or on the number of threads, so
// every path gives the same bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "common/shard.h"

namespace dynemb::cpu {

enum class InstructionSet { kPortable, kAvx2, kAvx512 };

InstructionSet best_instruction_set();
extern InstructionSet instruction_set;

template <class F>
[[gnu::flatten, gnu::noinline]] void run_portable(const F& f) {
  f();
}

#ifdef __x86_64__
template <class F>
[[gnu::flatten, gnu::target("avx2,bmi2")]] void run_avx2(const F& f) {
  f();
}

template <class F>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl,bmi2")]] void run_avx512(
    const F& f) {
  f();
}
#endif

template <class F>
void run_vectorised(const F& f) {
#ifdef __x86_64__
  if (instruction_set == InstructionSet::kAvx512) return run_avx512(f);
  if (instruction_set == InstructionSet::kAvx2) return run_avx2(f);
#endif
  run_portable(f);
}

// Rows in one task. Less work than this is not worth waking a thread for.
constexpr int64_t kGrain = 2048;

inline int threads_for(int64_t rows, int threads) {
  return static_cast<int>(std::clamp<int64_t>(rows / kGrain, 1, threads));
}

// For jobs that each go through the slots of one working set, on one thread.
template <class Job>
int threads_for_slots(const std::vector<Job>& jobs, int threads) {
  int64_t slots = 0;
  for (const Job& job : jobs) slots += job.set->size;
  return threads_for(slots, threads);
}

template <class Body>
void for_each_task(int64_t tasks, int threads, const Body& body) {
  if (threads == 1 || tasks <= 1) {  // even a team of one takes microseconds to start
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

// Items begin to end - 1 of one job of a batch.
struct Range {
  int64_t job, begin, end;
};

// The items of a range that pass a test, listed without a branch. Later loops can look ahead.
class Selection {
 public:
  template <class Test>
  Selection(Range r, const Test& test) {
    int64_t count = 0;
    for (int64_t i = r.begin; i < r.end; ++i) {
      items_[count] = static_cast<int32_t>(i);
      count += test(i);
    }
    count_ = count;
  }

  int64_t size() const { return count_; }
  int64_t operator[](int64_t k) const { return items_[k]; }
  const int32_t* begin() const { return items_; }
  const int32_t* end() const { return items_ + count_; }

 private:
  int32_t items_[kGrain];
  int64_t count_;
};

// Calls use(selection) for the items below n that pass a test, kGrain candidates at a time.
template <class Test, class Use>
void for_each_selection(int64_t n, const Test& test, const Use& use) {
  for (int64_t begin = 0; begin < n; begin += kGrain) {
    use(Selection({0, begin, std::min(begin + kGrain, n)}, test));
  }
}

// The ranges of a batch, cut in a way that does not depend on the number of threads.
struct Ranges {
  std::vector<Range> list;
  int64_t rows = 0;

  void add(int64_t job, int64_t begin, int64_t end, int64_t rows_per_item = 1) {
    const int64_t step = std::max<int64_t>(kGrain / rows_per_item, 1);
    for (int64_t i = begin; i < end; i += step) list.push_back({job, i, std::min(i + step, end)});
    rows += (end - begin) * rows_per_item;
  }

  template <class Body>
  void run(int threads, const Body& body) const {
    for_each_task(list.size(), threads_for(rows, threads), [&](int64_t i) { body(list[i]); });
  }

  // Runs `body` and adds up its results for each job, in a fixed order.
  template <class T, class Body>
  std::vector<T> sum(size_t jobs, int threads, const Body& body) const {
    std::vector<T> parts(list.size()), totals(jobs);
    for_each_task(list.size(), threads_for(rows, threads),
                  [&](int64_t i) { parts[i] = body(list[i]); });
    for (size_t i = 0; i < list.size(); ++i) totals[list[i].job] += parts[i];
    return totals;
  }
};

template <int64_t kDim>
using Width = std::integral_constant<int64_t, kDim>;

// Runs `f(dim)` vectorised. Common widths arrive as constants, so that their loops unroll.
template <class F>
void run_at_width(int64_t dim, const F& f) {
  const auto run = [&](auto width) { run_vectorised([&] { f(width); }); };
  switch (dim) {
    case 16:
      return run(Width<16>{});
    case 32:
      return run(Width<32>{});
    case 64:
      return run(Width<64>{});
    case 128:
      return run(Width<128>{});
    default:
      return run(dim);
  }
}

// Runs `f(dim, Element{})` vectorised, where `Element` is the type of the shard's weights.
template <class F>
void run_on_rows(const Shard& shard, const F& f) {
  if (shard.dtype == Dtype::kBFloat16) return run_vectorised([&] { f(shard.dim, BFloat16{}); });
  if (shard.dtype == Dtype::kFloat16) return run_vectorised([&] { f(shard.dim, Float16{}); });
  run_at_width(shard.dim, [&](auto dim) { f(dim, float{}); });
}

}  // namespace dynemb::cpu
