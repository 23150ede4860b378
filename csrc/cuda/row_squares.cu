// Row-wise Adagrad on a column-wise table: the parts add up each row's squared gradient.
#include "cuda/kernels.h"
#include "cuda/records.h"

namespace dynemb::cuda {
namespace {

struct Squaring {
  WorkingSet set;
  Shard shard;
  Update u;
  const int64_t* starts;
  int world;
  float* message;
};

struct Averaging {
  const int64_t* starts;
  int64_t dim;
  float* means;
};

template <class Element>
struct PackSquare {
  __device__ void operator()(const Squaring& job, int64_t slot, Team team) const {
    const WorkingSet& set = job.set;
    const int64_t dim = job.shard.dim;
    const bool steps = has_update(set, slot) || is_new(set, slot), decays = job.u.weight_decay != 0;
    float squares = 0;
    for (int64_t c = team.lane; steps && c < dim; c += team.size) {
      const float weight =
          decays ? weight_of<Element>(job.shard, set.keys[slot], set.rows[slot], c) : 0.0f;
      const float g = decayed_gradient(job.u, weight, set.grads[slot * dim + c]);
      squares += g * g;
    }
    squares = team.sum(squares);
    for (int rank = team.lane; rank < job.world; rank += team.size) {
      if (job.starts[rank] >= 0) job.message[job.starts[rank] + slot] = squares;
    }
  }
};

const int64_t* upload_starts(const Sets& sets, int world, const int64_t* starts,
                             const Context& on) {
  return on.upload(std::vector<int64_t>(starts, starts + sets.size() * world));
}

}  // namespace

void pack_row_squares(const Sets& sets, const std::vector<Update>& updates, int world,
                      const int64_t* starts, float* message, const Context& on) {
  const int64_t* uploaded = upload_starts(sets, world, starts, on);
  TypedBatch<Squaring> slots(on);
  for (size_t t = 0; t < sets.size(); ++t) {
    const Shard& shard = *sets[t]->shard;
    const Squaring job{*sets[t], shard, updates[t], uploaded + t * world, world, message};
    slots.add(job, sets[t]->size, shard.dim, shard.dtype);
  }
  slots.run<PackSquare>();
}

void mean_row_squares(const Sets& sets, const std::vector<int64_t>& dims, int world,
                      const int64_t* starts, const float* message, float* means,
                      const Context& on) {
  const int64_t* uploaded = upload_starts(sets, world, starts, on);
  Batch<Averaging> slots(on);
  for (size_t t = 0; t < sets.size(); means += sets[t++]->size) {
    slots.add({uploaded + t * world, dims[t], means}, sets[t]->size);
  }
  slots.run([=] __device__(const Averaging& job, int64_t slot, Team) {
    job.means[slot] = sum_of_parts(message, job.starts, world, slot) / static_cast<float>(job.dim);
  });
}

}  // namespace dynemb::cuda
