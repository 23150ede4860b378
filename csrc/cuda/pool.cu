// The forward of a lookup, once every slot has its row.
#include "cuda/kernels.h"
#include "cuda/rows.h"

namespace dynemb::cuda {
namespace {

// Splitting a bag costs loads, and pays only if the launch would otherwise wait for that bag alone.
// So a bag is long if it has more than kLongBag ids, and more than one in kMostLongBags of all.
constexpr int64_t kLongBag = 1024, kMostLongBags = 256;

struct Reading {
  Feature f;
  const void* const* addresses;
  int64_t dim, long_bag;
  uint32_t stride;  // 64 bits would spill registers
  Dtype dtype;
  float* out;

  Reading(const Feature& f, float* out)
      : f(f),
        addresses(f.set->addresses),
        dim(f.set->shard->dim),
        long_bag(larger(kLongBag, divide_up(f.num_ids, kMostLongBags))),
        stride(static_cast<uint32_t>(f.output_stride(dim))),
        dtype(f.set->shard->dtype),
        out(out) {}

  __device__ float* output(int64_t row) const {
    return out + uint64_t{static_cast<uint32_t>(row)} * stride;
  }

  __device__ bool is_long(int64_t bag) const {
    return f.bounds[bag + 1] - f.bounds[bag] > long_bag;
  }

  __device__ int64_t bag_of(int64_t i) const {
    return first_that_fails(f.num_bags, [&](int64_t b) { return f.bounds[b + 1] <= i; });
  }

  // The row of id i; null for padding, and from `end` on.
  template <class Element>
  __device__ const Element* row(int64_t i, int64_t end) const {
    const int32_t slot = i < end ? f.slots[i] : kPadding;
    return slot == kPadding ? nullptr : static_cast<const Element*>(addresses[slot]);
  }
};

// Calls use(i, chunk, present) for ids `begin` to `end - 1` in order, loading kRows at once.
template <class Element, int kRows = kAtOnce, int N, class Use>
__device__ __forceinline__ void for_rows(const Reading& job, int64_t begin, int64_t end,
                                         Columns<N> columns, Use&& use) {
  for (int64_t i = begin; i < end; i += kRows) {
    const Element* rows[kRows];
    Packed<Element, N> chunks[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = job.row<Element>(i + r, end);
#pragma unroll
    for (int r = 0; r < kRows; ++r) chunks[r] = columns.fetch(rows[r]);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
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
        columns.put(job.output(i), values);
      });
    });
  }
};

// As `for_rows`, but for a warp whose lanes all have the same columns. Each lane loads other rows,
// so 32 times as many are under way, and then every lane is handed all of them in order.
template <class Element, int N, class Use>
__device__ __forceinline__ void for_rows_as_warp(const Reading& job, int64_t begin, int64_t end,
                                                 Columns<N> columns, Team warp, Use&& use) {
  for (int64_t i = begin; i < end; i += kAtOnce * kWarp) {
    const Element* rows[kAtOnce];
    Packed<Element, N> chunks[kAtOnce];
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) rows[r] = job.row<Element>(i + r * kWarp + warp.lane, end);
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) chunks[r] = columns.fetch(rows[r]);
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) {
      const unsigned present = __ballot_sync(warp.mask, rows[r] != nullptr);
      for (int lane = 0; lane < kWarp; ++lane) {
        Packed<Element, N> chunk = chunks[r];
#pragma unroll
        for (uint32_t& word : chunk.vectors[0].words) word = __shfl_sync(warp.mask, word, lane);
        const auto values = columns.make([&](int k) { return to_float(chunk[k]); });
        use(i + r * kWarp + lane, values, present >> lane & 1);
      }
    }
  }
}

// Some columns of a bag's sum or mean, as a `use` of the two functions above.
template <int N>
struct Sum {
  const Reading& job;
  Columns<N> columns;
  Chunk<float, N> sum{};
  int size = 0;

  // In the order of the ids, which gives the CPU's bits.
  __device__ __forceinline__ void operator()(int64_t i, const Chunk<float, N>& row, bool present) {
    if (!present) return;
    const float weight = job.f.weights ? job.f.weights[i] : 1.0f;
    sum = columns.make([&](int k) { return sum.at[k] + weight * row.at[k]; });
    ++size;
  }

  __device__ __forceinline__ void write(int64_t bag) {
    if (job.f.pooling == Pooling::kMean && size > 1) {
      sum = columns.make([&](int k) { return sum.at[k] / static_cast<float>(size); });
    }
    columns.put(job.output(bag), sum);
  }
};

// The same for its maximum. As in torch, the first of equal values wins, and an empty bag gives 0.
template <int N>
struct Maximum {
  const Reading& job;
  Columns<N> columns;
  Chunk<float, N> most{};
  Chunk<int32_t, N> winners = columns.make([](int) { return int32_t{kPadding}; });

  __device__ __forceinline__ void operator()(int64_t i, const Chunk<float, N>& row, bool present) {
    if (!present) return;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (winners.at[k] != kPadding && !(row.at[k] > most.at[k])) continue;
      most.at[k] = row.at[k];
      winners.at[k] = static_cast<int32_t>(i);
    }
  }

  __device__ __forceinline__ void write(int64_t bag) {
    columns.put(job.output(bag), most);
    columns.put(job.f.winners + bag * job.dim, winners);
  }
};

// A team pools a whole bag, unless the bag is long.
template <class Element>
struct PoolBag {
  __device__ void operator()(const Reading& job, int64_t bag, Team team) const {
    if (job.is_long(bag)) return;
    const int32_t begin = job.f.bounds[bag], end = job.f.bounds[bag + 1];
    for_columns<Element>(job.dim, team, [&](auto columns) {
      Sum<kChunk<Element>> sum{job, columns};
      for_rows<Element>(job, begin, end, columns, sum);
      sum.write(bag);
    });
  }
};

// A kernel of its own, since its registers would leave room for fewer teams of sums.
template <class Element>
struct MaxOfBag {
  __device__ void operator()(const Reading& job, int64_t bag, Team team) const {
    if (job.is_long(bag)) return;
    const int32_t begin = job.f.bounds[bag], end = job.f.bounds[bag + 1];
    for_columns<Element>(job.dim, team, [&](auto columns) {
      Maximum<kChunk<Element>> maximum{job, columns};
      for_rows<Element, 1>(job, begin, end, columns, maximum);
      maximum.write(bag);
    });
  }
};

// A warp pools one chunk of the columns of a long bag. The host does not know which bags are long.
// But each of those holds an id whose position is a multiple of `long_bag`, so there are warps for
// all such positions, and those of a bag's first one do the work.
template <class Element>
struct PoolLongBag {
  __device__ void operator()(const Reading& job, int64_t item, Team warp) const {
    const int64_t chunks = chunks_in(job.dim, job.dtype), id = item / chunks * job.long_bag;
    const int64_t bag = job.bag_of(id);
    if (bag == job.f.num_bags || !job.is_long(bag)) return;
    const int64_t begin = job.f.bounds[bag], end = job.f.bounds[bag + 1];
    if (id < begin || id - job.long_bag >= begin) return;
    const auto columns = chunk_at<Element>(item % chunks, job.dim);
    const auto pool_with = [&](auto pooling) {
      for_rows_as_warp<Element>(job, begin, end, columns, warp, pooling);
      if (warp.lane == 0) pooling.write(bag);
    };
    if (job.f.pooling == Pooling::kMax) return pool_with(Maximum<kChunk<Element>>{job, columns});
    pool_with(Sum<kChunk<Element>>{job, columns});
  }
};

}  // namespace

void pool(const Features& features, const std::vector<float*>& outputs, const Context& on) {
  TypedBatch<Reading> rows(on), sums(on), maxima(on), long_bags(on);
  for (size_t i = 0; i < features.size(); ++i) {
    const Reading job(features[i], outputs[i]);
    if (job.f.pooling == Pooling::kNone) {
      rows.add(job, divide_up(job.f.num_ids, kAtOnce), job.dim, job.dtype);
      continue;
    }
    auto& bags = job.f.pooling == Pooling::kMax ? maxima : sums;
    bags.add(job, job.f.num_bags, job.dim, job.dtype);
    if (job.f.num_ids > job.long_bag) {
      const int64_t warps = divide_up(job.f.num_ids, job.long_bag) * chunks_in(job.dim, job.dtype);
      long_bags.of(job.dtype).add(job, warps, kWarp);
    }
  }
  rows.run<CopyRows>();
  sums.run<PoolBag>();
  maxima.run<MaxOfBag>();
  long_bags.run<PoolLongBag>();
}

void weight_gradients(const Features& features, int64_t feature, const float* grad, float* out,
                      const Context& on) {
  const Reading job(features[feature], out);
  const int team_size = team_for_rows(job.dim, job.dtype);
  for_each(job.f.num_ids, team_size, on, [=] __device__(int64_t i, Team team) {
    const Feature& f = job.f;
    if (f.slots[i] == kPadding) return;
    const int64_t bag = job.bag_of(i);
    float product = 0;
    with_element(job.dtype, [&](auto element) {
      using Element = decltype(element);
      for_columns<Element>(job.dim, team, [&](auto columns) {
        const auto row = columns.load(job.row<Element>(i, f.num_ids));
        const auto upstream = columns.load(grad + bag * job.stride);
#pragma unroll
        for (int k = 0; k < kChunk<Element>; ++k) product += row.at[k] * upstream.at[k];
      });
    });
    product = team.sum(product);
    if (team.lane == 0) job.out[i] = product;
  });
}

}  // namespace dynemb::cuda
