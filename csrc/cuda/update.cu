// The optimizer step, on the rank that owns the rows.
#include "cuda/index.h"
#include "cuda/kernels.h"
#include "cuda/primitives.h"
#include "cuda/rows.h"

namespace dynemb::cuda {
namespace {

struct Stepping {
  WorkingSet set;
  Shard shard;
  int64_t first;  // of the set's slots, among those of all sets
};

struct Counting {
  WorkingSet set;
  Shard shard;
  KeyCounts* counts;
};

struct Updating {
  WorkingSet set;
  Shard shard;
  Update u;
};

// The rate of SGD, or of one row under row-wise Adagrad.
template <class Element>
__device__ float rate_of(const Updating& job, int64_t slot, const Element* weight, float* state,
                         Team team) {
  const Update& u = job.u;
  if (u.rule != Rule::kRowWiseAdagrad) return u.lr;
  const int64_t dim = job.shard.dim;
  float mean_square = 0;
  if (job.set.mean_squares != nullptr) {
    mean_square = job.set.mean_squares[slot];
  } else {
    for_columns<Element>(dim, team, [&](auto columns) {
      const auto w = columns.load(weight), sum = columns.load(job.set.grads + slot * dim);
#pragma unroll
      for (int k = 0; k < kChunk<Element>; ++k) {
        const float g = k < columns.count ? decayed_gradient(u, w.at[k], sum.at[k]) : 0.0f;
        mean_square += g * g;
      }
    });
    mean_square = team.sum(mean_square) / static_cast<float>(dim);
  }
  return team.from_first(team.lane == 0 ? row_wise_rate(u, mean_square, *state) : 0.0f);
}

template <class Element>
__device__ void update_row(const Updating& job, int64_t slot, int64_t row, Team team) {
  const Shard& shard = job.shard;
  const Update u = job.u;
  const int64_t dim = shard.dim;
  Element* weight = shard.weights.at<Element>(row);
  float* state = shard.state.row_bytes != 0 ? shard.state.at<float>(row) : nullptr;
  const float rate = rate_of(job, slot, weight, state, team);
  for_columns<Element>(dim, team, [&](auto columns) {
    const auto sum = columns.load(job.set.grads + slot * dim);
    auto w = columns.load(weight);
    if (u.rule == Rule::kAdam) {
      auto mean = columns.load(state), square = columns.load(state + dim);
      w = columns.make(
          [&](int k) { return adam(u, w.at[k], sum.at[k], mean.at[k], square.at[k]); });
      columns.put(state, mean);
      columns.put(state + dim, square);
    } else if (u.rule == Rule::kAdagrad) {
      auto squares = columns.load(state);
      w = columns.make([&](int k) { return adagrad(u, w.at[k], sum.at[k], squares.at[k]); });
      columns.put(state, squares);
    } else {
      w = columns.make([&](int k) { return descend(u, w.at[k], sum.at[k], rate); });
    }
    if constexpr (std::is_same_v<Element, float>) {
      columns.put(weight, w);
    } else {
      const uint64_t seed = hash(row_seed(shard.init, job.set.keys[slot]) + u.time);
      columns.put(weight, columns.make([&](int k) {
        const uint32_t noise = column_bits(seed, shard.first_column + columns.first + k);
        return round_stochastically<Element>(w.at[k], noise);
      }));
    }
  });
  if (team.lane == 0) shard.mark_changed(row);
}

template <class Element>
struct UpdateIfTouched {
  __device__ void operator()(const Updating& job, int64_t slot, Team team) const {
    if (has_update(job.set, slot)) update_row<Element>(job, slot, job.set.rows[slot], team);
  }
};

// Gives the new keys rows, in the order of their slots. It changes nothing before it has all the
// memory that it needs.
void insert_new(const Sets& sets, const std::vector<int64_t>& inserts, const Context& on) {
  Batch<Stepping> slots(on), rows(on);
  int64_t n = 0;
  for (size_t t = 0; t < sets.size(); ++t) {
    if (inserts[t] == 0) continue;
    const Stepping job{*sets[t], *sets[t]->shard, n};
    slots.add(job, job.set.size);
    rows.add(job, inserts[t], team_for_rows(job.shard.dim, job.shard.dtype));
    n += job.set.size;
  }
  if (n == 0) return;
  uint32_t* before = allocate_flags(n, on);
  slots.run([=] __device__(const Stepping& job, int64_t slot, Team) {
    before[job.first + slot] = is_new(job.set, slot);
  });
  rows.prepare();
  count_flags(before, n, on);
  slots.run([=] __device__(const Stepping& job, int64_t slot, Team) {
    if (!was_set(before, job.first + slot)) return;
    const int64_t row = job.shard.size + before[job.first + slot] - before[job.first];
    job.set.rows[slot] = row;
    append(job.shard, job.set.keys[slot], row);
  });
  rows.run([] __device__(const Stepping& job, int64_t i, Team team) {
    const Shard& shard = job.shard;
    const int64_t row = shard.size + i, key = *shard.keys.at<int64_t>(row);
    write_row(shard, key, kAbsent, false, shard.weights.at<void>(row), team);
    initialise_state(shard, row, team);
  });
  for (size_t t = 0; t < sets.size(); ++t) sets[t]->shard->size += inserts[t];
}

}  // namespace

void count_keys(const Sets& sets, KeyCounts* counts, const Context& on) {
  for_each(sets.size(), on, [=] __device__(int64_t t) { counts[t] = KeyCounts{}; });
  Batch<Counting> batch(on);
  for (size_t t = 0; t < sets.size(); ++t) {
    batch.add({*sets[t], *sets[t]->shard, counts + t}, sets[t]->size);
  }
  batch.run([] __device__(const Counting& job, int64_t slot, Team) {
    const WorkingSet& set = job.set;
    if (set.uses[slot] == 0) return;
    // A key that only other ranks looked up has not been searched for.
    if (set.rows[slot] == kUnknown) set.rows[slot] = row_of_key(job.shard, set.keys[slot]);
    if (set.rows[slot] >= job.shard.weights.device_rows) take_ticket(&job.counts->in_host_tier);
    if (set.uses[slot] == 1) return;
    if (set.rows[slot] == kAbsent) take_ticket(&job.counts->absent);
    if (set.rows[slot] >= 0) take_ticket(&job.counts->stored);
    if (set.scores) keep_highest(&job.counts->highest_score, set.scores[slot]);
  });
}

void update(const Sets& sets, const std::vector<Update>& updates,
            const std::vector<int64_t>& inserts, const Context& on) {
  TypedBatch<Updating> batch(on);
  for (size_t t = 0; t < sets.size(); ++t) {
    const Shard& shard = *sets[t]->shard;
    batch.add({*sets[t], shard, updates[t]}, sets[t]->size, shard.dim, shard.dtype);
  }
  batch.prepare();
  insert_new(sets, inserts, on);
  batch.run<UpdateIfTouched>();
}

}  // namespace dynemb::cuda
