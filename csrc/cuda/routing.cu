#include "cuda/kernels.h"
#include "cuda/launch.h"
#include "cuda/primitives.h"
#include "cuda/routing.h"

namespace dynemb::cuda {
namespace {

struct Labelling {
  Sender sender;
  int64_t table, first;
};

__host__ __device__ int copies_of(const ShardRanks& shard_ranks) {
  return shard_ranks.by_columns ? shard_ranks.count : 1;
}

// The rank that gets this copy of a slot, or -1.
__device__ int destination(const Sender& sender, int64_t slot, int copy, int world) {
  const WorkingSet& set = sender.set;
  if (sender.added != nullptr && slot >= set.size + static_cast<int64_t>(*sender.added)) return -1;
  const bool fetching = sender.what == Sender::kUnfetched;
  if (fetching ? set.rows[slot] != kUnknown : set.uses[slot] == 0) return -1;
  if (sender.what == Sender::kTouchedByReplica) return summing_replica(set.keys[slot], world);
  if (sender.shard_ranks.by_columns) return sender.shard_ranks.first + copy;
  const int owner = sender.shard_ranks.owner(set.keys[slot]);
  return sender.keep_own && owner == sender.shard_ranks.rank ? -1 : owner;
}

}  // namespace

// What is not sent gets the label after the last segment's, and so sorts to the end.
void sort_by_rank(const std::vector<Sender>& senders, int world, int32_t* order, int64_t* keys,
                  Count* report, const Context& on) {
  const int64_t tables = senders.size(), segments = world * tables;
  Batch<Labelling> batch(on);
  std::vector<const int64_t*> keys_of_sets;
  int64_t n = 0;
  for (int64_t t = 0; t < tables; ++t) {
    const int64_t items = (senders[t].end - senders[t].begin) * copies_of(senders[t].shard_ranks);
    batch.add({senders[t], t, n}, items);
    keys_of_sets.push_back(senders[t].set.keys);
    n += items;
  }
  if (n == 0) {
    on.zero(report, 1 + segments);
    return;
  }
  uint32_t *labels = on.allocate<uint32_t>(n), *slots = on.allocate<uint32_t>(n);
  batch.run([=] __device__(const Labelling& job, int64_t i, Team) {
    const int copies = copies_of(job.sender.shard_ranks);
    const int64_t slot = job.sender.begin + i / copies;
    const int rank = destination(job.sender, slot, static_cast<int>(i % copies), world);
    labels[job.first + i] = static_cast<uint32_t>(rank < 0 ? segments : rank * tables + job.table);
    slots[job.first + i] = static_cast<uint32_t>(slot);
  });
  const uint32_t* sorted =
      sort_by_key(labels, slots, reinterpret_cast<uint32_t*>(order), n, segments, on);
  for_each(segments, on, [=] __device__(int64_t segment) {
    const int64_t end = first_that_fails(n, [&](int64_t i) { return sorted[i] <= segment; });
    report[1 + segment] =
        end - first_that_fails(end, [&](int64_t i) { return sorted[i] < segment; });
    if (segment == segments - 1) report[0] = end;
  });
  if (keys == nullptr) return;
  const int64_t* const* sources = on.upload(keys_of_sets);
  for_each(n, on, [=] __device__(int64_t i) {
    if (sorted[i] < segments) keys[i] = sources[sorted[i] % tables][order[i]];
  });
}

void route_gradients(const Sets& sets, const std::vector<bool>& keep_own, int world,
                     int64_t* report, int32_t* order, const Context& on) {
  std::vector<Sender> senders;
  for (size_t t = 0; t < sets.size(); ++t) {
    const WorkingSet& set = *sets[t];
    senders.push_back(
        {set, set.shard->shard_ranks, Sender::kTouched, keep_own[t], 0, set.size, nullptr});
  }
  sort_by_rank(senders, world, order, nullptr, reinterpret_cast<Count*>(report), on);
}

void list_gradients(const Sets& sets, int replicas, int64_t* report, int32_t* order,
                    const Context& on) {
  std::vector<Sender> senders;
  for (const WorkingSet* set : sets) {
    senders.push_back(
        {*set, ShardRanks{}, Sender::kTouchedByReplica, false, 0, set->size, nullptr});
  }
  sort_by_rank(senders, replicas, order, nullptr, reinterpret_cast<Count*>(report), on);
}

}  // namespace dynemb::cuda
