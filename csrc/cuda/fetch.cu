// Kernels that give slots their rows, from this rank's shard or from other ranks'.
#include "cuda/index.h"
#include "cuda/kernels.h"
#include "cuda/rows.h"

namespace dynemb::cuda {
namespace {

struct Copying {
  WorkingSet set;
  Shard shard;
  float* buffer;
};

struct Serving {
  const Shard* shard;
  const int64_t* keys;
  float* rows;
};

struct Pointing {
  const void** addresses;
  const int32_t* slots;
  const float* rows;
  int64_t row_words;
};

}  // namespace

void copy_local_rows(const Sets& sets, const std::vector<int64_t>& copies, bool evaluating,
                     float* buffer, const Context& on) {
  Batch<Copying> batch(on);
  for (size_t t = 0; t < sets.size(); ++t) {
    if (copies[t] == 0) continue;
    const WorkingSet& set = *sets[t];
    const Shard& shard = *set.shard;
    batch.add({set, shard, buffer}, set.size - set.located, team_for_rows(shard.dim, shard.dtype));
    buffer += copies[t] * shard.row_words();
  }
  batch.run([=] __device__(const Copying& job, int64_t i, Team team) {
    const WorkingSet& set = job.set;
    const int64_t slot = set.located + i, row = set.rows[slot];
    if (row < kAbsent || job.shard.weights.in_device_tier(row)) return;
    float* copy =
        job.buffer + reinterpret_cast<int64_t>(set.addresses[slot]) * job.shard.row_words();
    write_row(job.shard, set.keys[slot], row, evaluating && job.shard.zeros_if_missing, copy, team);
    team.sync();  // all have read the place that `locate` left
    if (team.lane == 0) set.addresses[slot] = copy;
  });
}

void serve_rows(const std::vector<Shard*>& shards, bool evaluating, int world,
                const int64_t* counts, const int64_t* keys, float* rows, const Context& on) {
  std::vector<Shard> views;
  for (const Shard* shard : shards) views.push_back(*shard);
  const Shard* uploaded = on.upload(views);
  Batch<Serving> batch(on);
  for (size_t segment = 0; segment < world * shards.size(); ++segment) {
    const size_t t = segment % shards.size();
    batch.add({uploaded + t, keys, rows}, counts[segment],
              team_for_rows(views[t].dim, views[t].dtype));
    keys += counts[segment];
    rows += counts[segment] * views[t].row_words();
  }
  batch.run([=] __device__(const Serving& job, int64_t i, Team team) {
    const Shard& shard = *job.shard;
    const int64_t key = job.keys[i];
    const int64_t row = team.from_first(team.lane == 0 ? row_of_key(shard, key) : 0);
    const bool zeros = evaluating && shard.zeros_if_missing;
    write_row(shard, key, row, zeros, job.rows + i * shard.row_words(), team);
  });
}

void point_at_rows(const Sets& sets, int world, const int64_t* starts, const int64_t* counts,
                   const int32_t* order, const float* rows, const Context& on) {
  Batch<Pointing> batch(on);
  for (size_t segment = 0; segment < world * sets.size(); ++segment) {
    const WorkingSet& set = *sets[segment % sets.size()];
    // A column-wise slot is in several segments, and gets a whole row of its own from the caller.
    batch.add({set.addresses, order, rows + starts[segment], set.shard->row_words()},
              counts[segment]);
    order += counts[segment];
  }
  batch.run([] __device__(const Pointing& job, int64_t i, Team) {
    job.addresses[job.slots[i]] = job.rows + i * job.row_words;
  });
}

}  // namespace dynemb::cuda
