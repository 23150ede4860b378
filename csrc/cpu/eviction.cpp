// Finds a shard's lowest (score, key) pairs at a constant cost for each. See `Queue`.
#include <limits>

#include "cpu/kernels.h"
#include "cpu/launch.h"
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

// Takes up to n rows off the queue, lowest first, and returns how many.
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

void rescore_table(const Scoring& scoring) {
  const WorkingSet set = *scoring.set;
  Shard& shard = *set.shard;
  const auto test = [&](int64_t slot) { return set.uses[slot] > 1; };
  for_each_selection(set.size, test, [&](const Selection& counted) {
    for (int64_t i = 0; i < counted.size(); ++i) {
      const int64_t ahead = counted[std::min(i + kEntriesAhead, counted.size() - 1)];
      prefetch(shard.scores.at<int64_t>(set.rows[ahead]));
      int64_t& score = *shard.scores.at<int64_t>(set.rows[counted[i]]);
      score = next_score(scoring, set, counted[i], score);
      push(shard.queue, {score, set.keys[counted[i]]});
    }
  });
}

// Pops the wanted rows, and then the expired ones while there is room.
void fill(const Shortlist& list, EvictionEntry* out, Progress& progress) {
  int64_t n = pop_lowest(*list.shard, list.wanted, kHighest, out);
  progress.covered = kEverything;
  if (n == list.wanted) {
    if (list.horizon != kNoScore)
      n += pop_lowest(*list.shard, list.room - n, list.horizon, out + n);
    progress.covered = last_with_score(list.horizon);
    if (n == list.room || (n != 0 && progress.covered < out[n - 1])) progress.covered = out[n - 1];
  }
  progress.listed = n;
}

int threads_for_lists(const Shortlists& lists, int threads) {
  return lists.empty() ? 1 : threads_for(lists.back().first_entry + lists.back().room, threads);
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

void rescore(const std::vector<Scoring>& scorings, int threads) {
  for_each_task(scorings.size(), threads_for_slots(scorings, threads),
                [&](int64_t t) { rescore_table(scorings[t]); });
}

void measure_queues(const std::vector<Shard*>& shards, const std::vector<int64_t>&,
                    QueueLengths* lengths) {
  std::fill_n(lengths, shards.size(), QueueLengths{});
}

void list_lowest(const Shortlists& lists, const QueueLengths*, EvictionEntry* entries,
                 int64_t* stamps, Progress* progress, int threads) {
  for_each_task(lists.size(), threads_for_lists(lists, threads), [&](int64_t t) {
    const Shortlist& list = lists[t];
    const Shard& shard = *list.shard;
    progress[t] = {};
    fill(list, entries + list.first_entry, progress[t]);
    start_search(list, entries, progress[t]);
    if (shard.stamps.row_bytes == 0) return;
    for (int64_t i = list.first_entry; i < list.first_entry + progress[t].listed; ++i) {
      const int64_t key = entries[i].key;
      stamps[i] = *shard.stamps.at<int32_t>(shard.index.find(key, shard.index.home(key)));
    }
  });
}

void erase_lowest(const Shortlists& lists, const EvictionEntry* entries,
                  const std::vector<int64_t>& listed, const std::vector<int64_t>& counts,
                  int threads) {
  for_each_task(lists.size(), threads_for_lists(lists, threads), [&](int64_t t) {
    Shard& shard = *lists[t].shard;
    const EvictionEntry* lowest = entries + lists[t].first_entry;
    std::vector<int64_t> keys(counts[t]);
    for (int64_t i = 0; i < counts[t]; ++i) keys[i] = lowest[i].key;
    erase(shard, keys.data(), counts[t]);
    for (int64_t i = counts[t]; i < listed[t]; ++i) push(shard.queue, lowest[i]);
    shard.queue.last_evicted = counts[t];
  });
}

}  // namespace dynemb::cpu
