// A shard's `Queue` on a GPU. It is no heap, and the host does not know how full it is:
//
//   | entries pushed in any order |  free  | entries in ascending order | QueueState |
//
// Between them, the two runs have an entry for every row up to the bound, and stale entries.
#pragma once

#include "common/shortlist.h"
#include "cuda/launch.h"

namespace dynemb::cuda {

struct QueueState {
  int64_t pushed;  // above `first_sorted`, entries have been lost and the queue needs a refill
  int64_t first_sorted;
  EvictionEntry bound;
};

// Where the sorted run ends.
__host__ __device__ inline int64_t end_of(const Queue& queue) {
  return queue.capacity - sizeof(QueueState) / sizeof(EvictionEntry);
}

// It holds garbage until the queue is filled.
__device__ inline QueueState& state_of(const Queue& queue) {
  return *reinterpret_cast<QueueState*>(queue.heap + end_of(queue));
}

__device__ inline void set_score(const Shard& shard, int64_t row, EvictionEntry entry) {
  *shard.scores.at<int64_t>(row) = entry.score;
  if (!shard.queue.filled) return;
  QueueState& state = state_of(shard.queue);
  if (state.bound < entry) return;
  const int64_t at = take_ticket(&state.pushed);
  if (at < state.first_sorted) shard.queue.heap[at] = entry;
}

__device__ inline QueueLengths measure(const Queue& queue, int64_t horizon) {
  const QueueState& state = state_of(queue);
  const int64_t sorted = end_of(queue) - state.first_sorted;
  const EvictionEntry* run = queue.heap + state.first_sorted;
  const int64_t expired = count_below(run, sorted, last_with_score(horizon), true);
  const bool covers_score = state.bound.key == INT64_MAX || state.bound.score == INT64_MIN;
  return {state.pushed, sorted, expired, state.bound.score - !covers_score};
}

}  // namespace dynemb::cuda
