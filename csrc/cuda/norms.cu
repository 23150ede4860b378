// Sums over the gradients of touched slots, in an order that depends on the set's size alone.
#include "cuda/kernels.h"
#include "cuda/rows.h"

namespace dynemb::cuda {
namespace {

constexpr int64_t kMostParts = 16384;  // of one set: enough warps to fill a GPU
constexpr int64_t kFewestSlots = 16;   // in a part

struct Summing {
  WorkingSet set;
  int64_t dim, slots_in_part, num_parts, first_part, number;
  int row_team;
};

// In double, so that the total is infinite only if an element is.
struct Square {
  __device__ double operator()(float x) const { return double{x} * x; }
};

struct IsZero {
  __device__ double operator()(float x) const { return x == 0; }
};

// A warp adds up a part, with as many rows at a time as it has room for.
template <class Of>
__device__ double sum_part(const Summing& job, int64_t part, Team warp, const Of& of) {
  const Team row_team{warp.lane % job.row_team, job.row_team, 0};
  const int64_t end = smaller((part + 1) * job.slots_in_part, job.set.size);
  double sum = 0;
  for (int64_t slot = part * job.slots_in_part + warp.lane / job.row_team; slot < end;
       slot += kWarp / job.row_team) {
    if (job.set.uses[slot] == 0) continue;
    for_columns<float>(job.dim, row_team, [&](Columns<4> columns) {
      const auto values = columns.load(job.set.grads + slot * job.dim);
#pragma unroll
      for (int k = 0; k < 4; ++k) sum += k < columns.count ? of(values.at[k]) : 0;
    });
  }
  return warp.sum(sum);
}

template <class Of>
void sum_over_gradients(const Sets& sets, double* totals, const Context& on, const Of& of) {
  Batch<Summing> parts(on), wholes(on);
  int64_t total_parts = 0;
  for (size_t t = 0; t < sets.size(); ++t) {
    const WorkingSet& set = *sets[t];
    const int64_t dim = set.shard->dim;
    const int64_t slots = larger(divide_up(set.size, kMostParts), kFewestSlots);
    const Summing job{set,
                      dim,
                      slots,
                      divide_up(set.size, slots),
                      total_parts,
                      static_cast<int64_t>(t),
                      team_for_rows(dim)};
    parts.add(job, job.num_parts, kWarp);
    wholes.add(job, 1, kWarp);
    total_parts += job.num_parts;
  }
  double* sums = on.allocate<double>(total_parts);
  parts.run([=] __device__(const Summing& job, int64_t part, Team warp) {
    const double sum = sum_part(job, part, warp, of);
    if (warp.lane == 0) sums[job.first_part + part] = sum;
  });
  wholes.run([=] __device__(const Summing& job, int64_t, Team warp) {
    double sum = 0;
#pragma unroll 8
    for (int64_t i = warp.lane; i < job.num_parts; i += kWarp) sum += sums[job.first_part + i];
    sum = warp.sum(sum);
    if (warp.lane == 0) totals[job.number] = sum;
  });
}

}  // namespace

void sum_squares(const Sets& sets, double* squares, const Context& on) {
  sum_over_gradients(sets, squares, on, Square{});
}

std::vector<int64_t> count_zeros(const Sets& sets, const Context& on) {
  double* totals = on.allocate<double>(sets.size());
  sum_over_gradients(sets, totals, on, IsZero{});
  const std::vector<double> counts = on.download(totals, sets.size());
  return {counts.begin(), counts.end()};
}

}  // namespace dynemb::cuda
