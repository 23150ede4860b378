// Operations on one row. A team works on it.
#pragma once

#include "common/working_set.h"
#include "cuda/columns.h"
#include "cuda/launch.h"

namespace dynemb::cuda {

// How many rows a thread asks for before it uses the first, to hide the latency of memory.
constexpr int kAtOnce = 4;

__host__ __device__ inline int64_t chunks_in(int64_t dim, Dtype dtype) {
  return divide_up(dim, dtype == Dtype::kFloat32 ? kChunk<float> : kChunk<Float16>);
}

// The size of a team for rows of that width and type.
inline int team_for_rows(int64_t dim, Dtype dtype = Dtype::kFloat32) {
  return team_for(chunks_in(dim, dtype));
}

// Calls f(Element{}), where `Element` is the type that `dtype` names.
template <class F>
__device__ __forceinline__ void with_element(Dtype dtype, const F& f) {
  if (dtype == Dtype::kFloat32) {
    f(float{});
  } else if (dtype == Dtype::kBFloat16) {
    f(BFloat16{});
  } else {
    f(Float16{});
  }
}

// A batch with one launch for each type of row. A kernel for all three would need the registers of
// the 16-bit types, whose chunks are twice as long, and leave room for fewer threads.
template <class Job>
class TypedBatch {
 public:
  explicit TypedBatch(const Context& on) : batches_(3, Batch<Job>(on)) {}

  Batch<Job>& of(Dtype dtype) { return batches_[static_cast<int>(dtype)]; }

  void add(const Job& job, int64_t items, int64_t dim, Dtype dtype) {
    of(dtype).add(job, items, team_for_rows(dim, dtype));
  }

  void prepare() {
    for (Batch<Job>& batch : batches_) batch.prepare();
  }

  template <template <class Element> class Body>
  void run() {
    of(Dtype::kFloat32).run(Body<float>{});
    of(Dtype::kBFloat16).run(Body<BFloat16>{});
    of(Dtype::kFloat16).run(Body<Float16>{});
  }

 private:
  std::vector<Batch<Job>> batches_;
};

// Writes the key's stored row, or if there is none its initial value, or with `zeros` those.
__device__ inline void write_row(const Shard& shard, int64_t key, int64_t row, bool zeros, void* to,
                                 Team team) {
  with_element(shard.dtype, [&](auto element) {
    using Element = decltype(element);
    Element* out = static_cast<Element*>(to);
    const Element* stored = row == kAbsent ? nullptr : shard.weights.at<Element>(row);
    const Init init = shard.init;
    const uint64_t seed = row_seed(init, key);
    for_columns<Element>(shard.dim, team, [&](auto columns) {
      if (stored != nullptr) return columns.put(out, columns.fetch(stored));
      columns.store(out, columns.make([&](int k) {
        const uint32_t column = shard.first_column + columns.first + k;
        if (zeros) return 0.0f;
        return init.bell ? initial_value<true>(init, seed, column)
                         : initial_value<false>(init, seed, column);
      }));
    });
  });
}

// Fills everything of a new row but its weights.
__device__ inline void initialise_state(const Shard& shard, int64_t row, Team team) {
  for_columns<float>(shard.state.row_bytes / 4, team, [&](auto columns) {
    columns.put(shard.state.at<float>(row), columns.make([&](int) { return shard.initial_state; }));
  });
  if (team.lane == 0) shard.initialise_marks(row);
}

// Notes the uses that a team has just added to a slot's gradient, having read `uses` before.
__device__ inline void note_uses(const WorkingSet& set, int64_t slot, int64_t uses,
                                 int64_t counted_uses, int64_t score) {
  set.uses[slot] = larger(uses, 1) + counted_uses;
  if (set.scores) set.scores[slot] = uses ? larger(set.scores[slot], score) : score;
}

}  // namespace dynemb::cuda
