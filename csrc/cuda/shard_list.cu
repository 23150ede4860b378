// Kernels that reach several shards by key.
#include "cuda/index.h"
#include "cuda/kernels.h"
#include "cuda/primitives.h"
#include "cuda/queue.h"
#include "cuda/records.h"

namespace dynemb::cuda {
namespace {

struct Copying {
  Shard shard;
  int64_t first;  // of its keys, among those of all shards
  const int64_t* keys;
  float *weights, *states;
  int64_t time = 0;
  const int64_t* rows = nullptr;
};

template <class Element>
struct ReadRecord {
  __device__ void operator()(const Copying& job, int64_t i, Team team) const {
    const Shard& shard = job.shard;
    const int64_t key = job.keys[i], row = row_of_key(shard, key),
                  width = shard.state.row_bytes / 4;
    for (int64_t c = team.lane; c < shard.dim; c += team.size) {
      job.weights[i * shard.dim + c] = weight_of<Element>(shard, key, row, c);
    }
    for (int64_t c = team.lane; c < width; c += team.size) {
      job.states[i * width + c] =
          row == kAbsent ? shard.initial_state : shard.state.at<float>(row)[c];
    }
  }
};

// The rows from the shard's old size on are new.
template <class Element>
struct WriteRecord {
  __device__ void operator()(const Copying& job, int64_t i, Team team) const {
    const Shard& shard = job.shard;
    const int64_t row = job.rows[i], width = shard.state.row_bytes / 4;
    for (int32_t c = team.lane; c < shard.dim; c += team.size) {
      const float value = job.weights[i * shard.dim + c];
      shard.weights.at<Element>(row)[c] =
          rounded_average<Element>(shard, job.keys[i], c, job.time, value);
    }
    if (job.states == nullptr && row < shard.size) return;
    for (int64_t c = team.lane; c < width; c += team.size) {
      shard.state.at<float>(row)[c] = job.states ? job.states[i * width + c] : shard.initial_state;
    }
  }
};

}  // namespace

void find_in_shards(const std::vector<Shard*>& shards, const int64_t* places, const int64_t* keys,
                    int64_t n, Found* found, const Context& on) {
  std::vector<Shard> views;
  for (const Shard* shard : shards) views.push_back(*shard);
  const Shard* uploaded = on.upload(views);
  for_each(n, on, [=] __device__(int64_t i) {
    const Shard& shard = uploaded[places[i]];
    found[i] = found_at(shard, row_of_key(shard, keys[i]));
  });
}

void read_records(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                  const int64_t* keys, const std::vector<float*>& weights,
                  const std::vector<float*>& states, const Context& on) {
  TypedBatch<Copying> records(on);
  for (size_t t = 0; t < shards.size(); keys += counts[t++]) {
    const Shard& shard = *shards[t];
    records.add({shard, 0, keys, weights[t], states[t]}, counts[t], shard.dim, shard.dtype);
  }
  records.run<ReadRecord>();
}

void write_records(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                   const std::vector<int64_t>& inserts, const int64_t* keys,
                   const std::vector<float*>& weights, const std::vector<float*>& states,
                   const int64_t* scores, const std::vector<int64_t>& times, const Context& on) {
  int64_t n = 0;
  for (const int64_t count : counts) n += count;
  if (n == 0) return;
  int64_t* rows = on.allocate<int64_t>(n);
  uint32_t* absent = allocate_flags(n, on);
  Batch<Copying> each_key(on);
  TypedBatch<Copying> records(on);
  int64_t first = 0;
  for (size_t t = 0; t < shards.size(); first += counts[t++]) {
    const Copying job{*shards[t], first,    keys + first, weights[t],
                      states[t],  times[t], rows + first};
    each_key.add(job, counts[t]);
    records.add(job, counts[t], job.shard.dim, job.shard.dtype);
  }
  records.prepare();
  each_key.run([=] __device__(const Copying& job, int64_t i, Team) {
    rows[job.first + i] = row_of_key(job.shard, job.keys[i]);
    absent[job.first + i] = rows[job.first + i] == kAbsent;
  });
  count_flags(absent, n, on);
  each_key.run([=] __device__(const Copying& job, int64_t i, Team) {
    const Shard& shard = job.shard;
    int64_t& row = rows[job.first + i];
    if (row == kAbsent) {
      row = shard.size + absent[job.first + i] - absent[job.first];
      append(shard, job.keys[i], row);
      shard.initialise_marks(row);
    }
    shard.mark_changed(row);
    if (shard.scores.row_bytes != 0) set_score(shard, row, {scores[job.first + i], job.keys[i]});
  });
  records.run<WriteRecord>();
  for (size_t t = 0; t < shards.size(); ++t) shards[t]->size += inserts[t];
}

void erase_from_shards(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                       const int64_t* keys, const Context& on) {
  std::vector<Erasure> erasures;
  for (size_t t = 0; t < shards.size(); keys += counts[t++]) {
    erasures.push_back({shards[t], keys, 1, counts[t]});
  }
  erase_stored(erasures, on);
}

void forget_rows(const Sets& sets, const Context& on) {
  Batch<WorkingSet> slots(on);
  for (const WorkingSet* set : sets) slots.add(*set, set->size);
  slots.run([] __device__(const WorkingSet& set, int64_t slot, Team) { forget_row(set, slot); });
}

}  // namespace dynemb::cuda
