// Row-wise Adagrad on a column-wise table: the parts add up each row's squared gradient.
#include "cpu/kernels.h"
#include "cpu/launch.h"
#include "cpu/rows.h"

namespace dynemb::cpu {
namespace {

// The sum of the squares of term(0) to term(n - 1), in an order that no vector width changes.
template <class Term>
float sum_of_squares(int64_t n, const Term& term) {
  constexpr int kLanes = 4;
  float lanes[kLanes] = {};
  const int64_t whole = n / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane) * term(i + lane);
  }
  for (int64_t i = whole; i < n; ++i) lanes[0] += term(i) * term(i);
  return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}

template <class Element>
void square_range(const WorkingSet set, const Update u, Range r, float* squares) {
  const Shard& shard = *set.shard;
  std::vector<Element> initial(shard.dim);  // without weight decay, these zeros serve every row
  for (int64_t slot = r.begin; slot < r.end; ++slot) {
    squares[slot - r.begin] = 0;
    if (!has_update(set, slot) && !is_new(set, slot)) continue;
    const Element* weight = initial.data();
    if (u.weight_decay != 0 && set.rows[slot] >= 0) {
      weight = shard.weights.at<Element>(set.rows[slot]);
    } else if (u.weight_decay != 0) {
      initialise_row(shard, set.keys[slot], initial.data());
    }
    const float* sum = set.grads + slot * shard.dim;
    squares[slot - r.begin] = sum_of_squares(
        shard.dim, [&](int64_t c) { return decayed_gradient(u, to_float(weight[c]), sum[c]); });
  }
}

}  // namespace

void pack_row_squares(const Sets& sets, const std::vector<Update>& updates, int world,
                      const int64_t* starts, float* message, int threads) {
  Ranges ranges;
  for (size_t t = 0; t < sets.size(); ++t) ranges.add(t, 0, sets[t]->size);
  ranges.run(threads, [&](Range r) {
    float squares[kGrain];
    run_on_rows(*sets[r.job]->shard, [&](int64_t, auto element) {
      square_range<decltype(element)>(*sets[r.job], updates[r.job], r, squares);
    });
    for (int rank = 0; rank < world; ++rank) {
      const int64_t start = starts[r.job * world + rank];
      if (start >= 0) std::copy_n(squares, r.end - r.begin, message + start + r.begin);
    }
  });
}

void mean_row_squares(const Sets& sets, const std::vector<int64_t>& dims, int world,
                      const int64_t* starts, const float* message, float* means) {
  for (size_t t = 0; t < sets.size(); ++t) {
    for (int64_t slot = 0; slot < sets[t]->size; ++slot) {
      *means++ = sum_of_parts(message, starts + t * world, world, slot) / dims[t];
    }
  }
}

}  // namespace dynemb::cpu
