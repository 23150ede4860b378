// The forward of a lookup, once every slot has its row.
#include "cuda/kernels.h"
#include "cuda/rows.h"

namespace dynemb::cuda {
namespace {

struct Reading {
  Feature f;
  const void* const* addresses;
  int64_t dim;
  Dtype dtype;
  float* out;

  Reading(const Feature& f, float* out)
      : f(f),
        addresses(f.set->addresses),
        dim(f.set->shard->dim),
        dtype(f.set->shard->dtype),
        out(out) {}

  // The row of id i; null for padding, and from `end` on.
  template <class Element>
  __device__ const Element* row(int64_t i, int64_t end) const {
    const int32_t slot = i < end ? f.slots[i] : kPadding;
    return slot == kPadding ? nullptr : static_cast<const Element*>(addresses[slot]);
  }
};

// Calls use(i, chunk, present) for ids `begin` to `end - 1` in order, loading several at once.
template <class Element, int N, class Use>
__device__ __forceinline__ void for_rows(const Reading& job, int64_t begin, int64_t end,
                                         Columns<N> columns, const Use& use) {
  for (int64_t i = begin; i < end; i += kAtOnce) {
    const Element* rows[kAtOnce];
    Packed<Element, N> chunks[kAtOnce];
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) rows[r] = job.row<Element>(i + r, end);
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) chunks[r] = columns.fetch(rows[r]);
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) {
      const auto values = columns.make([&](int k) { return to_float(chunks[r][k]); });
      if (i + r < end) use(i + r, values, rows[r] != nullptr);
    }
  }
}

template <class Element>
struct CopyRows {
  __device__ void operator()(const Reading& job, int64_t item, Team team) const {
    const int64_t begin = item * kAtOnce, end = smaller(begin + kAtOnce, job.f.num_ids);
    for_columns<Element>(job.dim, team, [&](auto columns) {
      for_rows<Element>(job, begin, end, columns, [&](int64_t i, const auto& values, bool) {
        columns.put(job.out + i * job.dim, values);
      });
    });
  }
};

// In the order of the ids, which gives the CPU's bits.
template <class Element>
__device__ void sum_bag(const Reading& job, int64_t bag, Team team) {
  const Feature& f = job.f;
  for_columns<Element>(job.dim, team, [&](auto columns) {
    auto sum = columns.make([](int) { return 0.0f; });
    int size = 0;
    for_rows<Element>(job, f.bounds[bag], f.bounds[bag + 1], columns,
                      [&](int64_t i, const auto& values, bool present) {
                        if (!present) return;
                        const float weight = f.weights ? f.weights[i] : 1.0f;
                        sum =
                            columns.make([&](int k) { return sum.at[k] + weight * values.at[k]; });
                        ++size;
                      });
    if (f.pooling == Pooling::kMean && size > 1) {
      sum = columns.make([&](int k) { return sum.at[k] / static_cast<float>(size); });
    }
    columns.put(job.out + bag * job.dim, sum);
  });
}

// As in torch, the first of equal values wins, and an empty bag gives zeros.
template <class Element>
__device__ void max_bag(const Reading& job, int64_t bag, Team team) {
  const Feature& f = job.f;
  for_columns<Element>(job.dim, team, [&](auto columns) {
    auto most = columns.make([](int) { return 0.0f; });
    auto winners = columns.make([](int) { return int32_t{kPadding}; });
    for (int32_t i = f.bounds[bag]; i < f.bounds[bag + 1]; ++i) {
      const Element* row = job.row<Element>(i, f.num_ids);
      if (row == nullptr) continue;
      const auto values = columns.load(row);
#pragma unroll
      for (int k = 0; k < kChunk<Element>; ++k) {
        if (winners.at[k] != kPadding && !(values.at[k] > most.at[k])) continue;
        most.at[k] = values.at[k];
        winners.at[k] = i;
      }
    }
    columns.put(job.out + bag * job.dim, most);
    columns.put(f.winners + bag * job.dim, winners);
  });
}

template <class Element>
struct PoolBag {
  __device__ void operator()(const Reading& job, int64_t bag, Team team) const {
    if (job.f.pooling == Pooling::kMax) return max_bag<Element>(job, bag, team);
    sum_bag<Element>(job, bag, team);
  }
};

}  // namespace

void pool(const Features& features, const std::vector<float*>& outputs, const Context& on) {
  TypedBatch<Reading> rows(on), bags(on);
  for (size_t i = 0; i < features.size(); ++i) {
    const Reading job(features[i], outputs[i]);
    if (job.f.pooling == Pooling::kNone) {
      rows.add(job, divide_up(job.f.num_ids, kAtOnce), job.dim, job.dtype);
    } else {
      bags.add(job, job.f.num_bags, job.dim, job.dtype);
    }
  }
  rows.run<CopyRows>();
  bags.run<PoolBag>();
}

void weight_gradients(const Features& features, int64_t feature, const float* grad, float* out,
                      const Context& on) {
  const Reading job(features[feature], out);
  const int team_size = team_for_rows(job.dim, job.dtype);
  for_each(job.f.num_ids, team_size, on, [=] __device__(int64_t i, Team team) {
    const Feature& f = job.f;
    if (f.slots[i] == kPadding) return;
    const int64_t bag =
        first_that_fails(f.num_bags, [&](int64_t b) { return f.bounds[b + 1] <= i; });
    float product = 0;
    with_element(job.dtype, [&](auto element) {
      using Element = decltype(element);
      for_columns<Element>(job.dim, team, [&](auto columns) {
        const auto row = columns.load(job.row<Element>(i, f.num_ids));
        const auto upstream = columns.load(grad + bag * job.dim);
#pragma unroll
        for (int k = 0; k < kChunk<Element>; ++k) product += row.at[k] * upstream.at[k];
      });
    });
    product = team.sum(product);
    if (team.lane == 0) job.out[i] = product;
  });
}

}  // namespace dynemb::cuda
