// Operations on one row that several kernels share.
#pragma once

#include <algorithm>

#include "common/half.h"
#include "common/working_set.h"
#include "cpu/ahead.h"

namespace dynemb::cpu {

// For where plain loops fail: the compiler makes narrow or slow moves of those that copy or clear.
typedef float Floats __attribute__((vector_size(32), aligned(4)));
constexpr int64_t kFloats = sizeof(Floats) / sizeof(float);

template <class To, class From>
void copy_row(To* to, const From* from, int64_t dim) {
  int64_t done = 0;
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, float>) {
    for (; done + kFloats <= dim; done += kFloats) {
      *reinterpret_cast<Floats*>(to + done) = *reinterpret_cast<const Floats*>(from + done);
    }
  }
#pragma omp simd
  for (int64_t c = done; c < dim; ++c) {
    if constexpr (std::is_same_v<To, From>) {
      to[c] = from[c];
    } else {
      to[c] = round_to<To>(to_float(from[c]));
    }
  }
}

// The row of a key that is not stored.
template <class Element>
void initialise_row(const Shard& shard, int64_t key, Element* row, bool zeros = false) {
  const Init init = shard.init;
  const uint64_t seed = row_seed(init, key);
  const int32_t dim = static_cast<int32_t>(shard.dim), first = shard.first_column;
  if (zeros) {
    std::fill_n(row, dim, Element{});
  } else if (init.bell) {
    // `initial_value` in three loops. In one, its chain of operations is too long to overlap.
    constexpr int32_t kBlock = 128;
    float x[kBlock], tail[kBlock];
    for (int32_t done = 0; done < dim; done += kBlock, row += kBlock) {
      const int32_t n = std::min(kBlock, dim - done);
      for (int32_t c = 0; c < n; ++c) x[c] = uniform_draw<true>(init, seed, first + done + c);
      for (int32_t c = 0; c < n; ++c) tail[c] = tail_of(x[c]);
      for (int32_t c = 0; c < n; ++c) {
        row[c] = round_to<Element>(scaled(init, normal_quantile(x[c], tail[c])));
      }
    }
  } else {
    for (int32_t c = 0; c < dim; ++c)
      row[c] = round_to<Element>(initial_value<false>(init, seed, first + c));
  }
}

// Fills everything of a new row but its weights.
inline void initialise_state(const Shard& shard, int64_t row) {
  if (shard.state.row_bytes != 0) {
    std::fill_n(shard.state.at<float>(row), shard.state.row_bytes / 4, shard.initial_state);
  }
  shard.initialise_marks(row);
}

// The sum of term(0) to term(n - 1), in an order that is the same at every vector width.
template <class T, class Term>
T ordered_sum(int64_t n, const Term& term) {
  constexpr int kLanes = 16;
  T lanes[kLanes] = {};
  const int64_t whole = n / kLanes * kLanes;
#pragma GCC unroll 8
  for (int64_t i = 0; i < whole; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
  }
  for (int64_t i = whole; i < n; ++i) lanes[i - whole] += term(i);
  for (int lane = 0; lane < 8; ++lane) lanes[lane] += lanes[lane + 8];
  for (int lane = 0; lane < 4; ++lane) lanes[lane] += lanes[lane + 4];
  return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

// Counts a use of a slot, and gives the bits of its gradient to keep. The first use masks out the
// garbage that was there, which saves zeroing the buffer and costs no branch.
inline uint32_t count_use(const WorkingSet& set, int32_t slot, int64_t counted_uses) {
  const int64_t uses = set.uses[slot];
  set.uses[slot] = uses + (uses == 0) + counted_uses;
  return -static_cast<uint32_t>(uses != 0);
}

// Adds term(column) to a slot's gradient.
template <class Term>
void add_gradient(const WorkingSet& set, int32_t slot, int64_t counted_uses, int64_t score,
                  int64_t dim, const Term& term) {
  float* sum = set.grads + slot * dim;
  const uint32_t keep = count_use(set, slot, counted_uses);
  if (set.scores) set.scores[slot] = keep ? std::max(set.scores[slot], score) : score;
#pragma omp simd
  for (int64_t c = 0; c < dim; ++c) {
    sum[c] = bit_cast<float>(bit_cast<uint32_t>(sum[c]) & keep) + term(c);
  }
}

}  // namespace dynemb::cpu
