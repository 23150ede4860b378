// Finds a shard's lowest (score, key) pairs at a constant cost for each. See `Queue`.
#include <limits>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace dynemb::cpu {
namespace {

constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
constexpr EvictionEntry kEverything{kHighest, kHighest};

bool later(const EvictionEntry& a, const EvictionEntry& b) { return b < a; }

// Takes in the lowest rows above the old bound, in one pass over the shard.
void refill(Shard& shard) {
  Queue& queue = shard.queue;
  const int64_t half = queue.capacity / 2;
  EvictionEntry cutoff = kEverything;
  const auto keep_lowest_half = [&] {
    std::nth_element(queue.heap, queue.heap + half - 1, queue.heap + queue.size);
    cutoff = queue.heap[half - 1];
    queue.size = half;
  };
  for (int64_t row = 0; row < shard.size; ++row) {
    const int64_t score = *shard.scores.at<int64_t>(row);
    if (score > cutoff.score) continue;
    const EvictionEntry entry{score, *shard.keys.at<int64_t>(row)};
    if (cutoff < entry || (queue.filled && !(queue.bound < entry))) continue;
    queue.heap[queue.size++] = entry;
    if (queue.size == queue.capacity) keep_lowest_half();
  }
  if (queue.size > half) keep_lowest_half();
  std::make_heap(queue.heap, queue.heap + queue.size, later);
  queue.bound = cutoff;
  queue.filled = true;
}

void push(Queue& queue, EvictionEntry entry) {
  if (!queue.filled || queue.bound < entry) return;
  if (queue.size == queue.capacity) {  // mostly stale entries: start again at the next pop
    queue.filled = false;
    queue.size = 0;
    return;
  }
  queue.heap[queue.size++] = entry;
  std::push_heap(queue.heap, queue.heap + queue.size, later);
}

}  // namespace

void set_scores(Shard& shard, const int64_t* rows, const int64_t* scores, int64_t n) {
  for (int64_t i = 0; i < n; ++i) {
    const int64_t ahead = rows[std::min(i + kRowsAhead, n - 1)];
    prefetch(shard.scores.at<int64_t>(ahead));
    *shard.scores.at<int64_t>(rows[i]) = scores[i];
    if (scores[i] > shard.queue.bound.score) continue;
    push(shard.queue, {scores[i], *shard.keys.at<int64_t>(rows[i])});
  }
}

int64_t pop_lowest(Shard& shard, int64_t n, int64_t highest_score, EvictionEntry* out) {
  Queue& queue = shard.queue;
  int64_t count = 0;
  while (count < n) {
    if (queue.size == 0) {
      if (queue.filled && !(queue.bound < EvictionEntry{highest_score, kHighest})) break;
      refill(shard);
      continue;
    }
    const EvictionEntry top = queue.heap[0];
    if (top.score > highest_score) break;
    const int64_t home = shard.index.home(top.key);
    prefetch(shard.index.buckets + home);
    while (queue.size > 0 && !(top < queue.heap[0])) {  // a pair may have been pushed twice
      std::pop_heap(queue.heap, queue.heap + queue.size--, later);
    }
    const int64_t row = shard.index.find(top.key, home);
    if (row != kAbsent && *shard.scores.at<int64_t>(row) == top.score) out[count++] = top;
  }
  return count;
}

void put_back(Shard& shard, const EvictionEntry* entries, int64_t n) {
  for (int64_t i = 0; i < n; ++i) push(shard.queue, entries[i]);
}

}  // namespace dynemb::cpu
