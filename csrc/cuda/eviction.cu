// Finds a shard's lowest (score, key) pairs. See `Queue`, which here is no heap but two runs: the
// sorted rows of the last refill, and those pushed since. Both are used up from the front.
#include "cuda/index.h"
#include "cuda/kernels.h"
#include "cuda/primitives.h"

namespace dynemb::cuda {
namespace {

constexpr int64_t kHighest = INT64_MAX;

struct Collected {
  int64_t matched, kept;
  bool all() const { return kept == matched; }
};

// One pass over the shard, for the rows above the queue's bound and up to `cutoff`. It keeps those
// whose hash is at most `odds`, while they fit in `room`, and sorts them.
Collected collect(const Shard& shard, EvictionEntry cutoff, uint64_t odds, uint64_t seed,
                  int64_t room, const Context& on) {
  Report report(2, on);
  Count *matched = report.take(1), *kept = report.take(1);
  for_each(shard.size, on, [=] __device__(int64_t row) {
    const Queue& queue = shard.queue;
    const int64_t score = *shard.scores.at<int64_t>(row);
    if (score > cutoff.score) return;
    const EvictionEntry entry{score, *shard.keys.at<int64_t>(row)};
    if (cutoff < entry || (queue.filled && !(queue.bound < entry))) return;
    take_ticket(matched);
    if (hash(hash(entry.key) + seed) > odds) return;
    const int64_t at = take_ticket(kept);
    if (at < room) queue.heap[at] = entry;
  });
  report.wait();
  const Collected found{report[matched], smaller(report[kept], room)};
  sort_entries(shard.queue.heap, found.kept, on);
  return found;
}

// Takes in the lowest rows above the old bound. A random sample tells where to cut, so it usually
// takes two passes. Where the cut falls changes the cost alone, never what is popped.
void refill(Shard& shard, const Context& on) {
  Queue& queue = shard.queue;
  const int64_t room = queue.capacity / 2;
  EvictionEntry cutoff{kHighest, kHighest};
  Collected found{};
  for (int64_t expected = shard.size, pass = 1;; ++pass) {
    const uint64_t odds = expected <= room ? UINT64_MAX : UINT64_MAX / expected * (room / 2);
    found = collect(shard, cutoff, odds, pass, room, on);
    if (found.all()) break;
    expected = found.matched;
    if (expected <= room || found.kept == 0) continue;
    cutoff = on.download(queue.heap + found.kept * (room * 3 / 4) / found.matched, 1)[0];
    expected = 0;
  }
  queue.first = 0;
  queue.size = queue.sorted = queue.first_pushed = found.kept;
  queue.bound = cutoff;
  queue.filled = true;
}

template <class EntryAt>
void push_each(Queue& shared, int64_t n, const Context& on, const EntryAt& entry_at) {
  if (!shared.filled || n == 0) return;
  const Queue queue = shared;
  Count* pushed = on.zeros<Count>(1);
  for_each(n, on, [=] __device__(int64_t i) {
    const EvictionEntry entry = entry_at(i);
    if (queue.bound < entry) return;
    const int64_t at = queue.size + take_ticket(pushed);
    if (at < queue.capacity) queue.heap[at] = entry;
  });
  shared.size += on.download(pushed, 1)[0];
  if (shared.size > shared.capacity) shared.filled = false;  // start again at the next pop
}

struct EntryOfRow {
  Pages keys;
  const int64_t *rows, *scores;
  __device__ EvictionEntry operator()(int64_t i) const {
    return {scores[i], *keys.at<int64_t>(rows[i])};
  }
};

struct EntryInList {
  const EvictionEntry* entries;
  __device__ EvictionEntry operator()(int64_t i) const { return entries[i]; }
};

struct Popped {
  int64_t count;
  bool past_highest;
};

// Pops up to n rows from among the queue's first `window` entries. Both runs must be sorted.
Popped pop_from_window(Shard& shard, int64_t n, int64_t window, int64_t highest_score,
                       EvictionEntry* out, const Context& on) {
  Queue& queue = shard.queue;
  const EvictionEntry *old = queue.heap + queue.first, *pushed = queue.heap + queue.first_pushed;
  const int64_t num_old = queue.sorted - queue.first, num_pushed = queue.size - queue.first_pushed;
  const int64_t from_old = smaller(num_old, window), both = from_old + smaller(num_pushed, window);
  EvictionEntry* merged = on.allocate<EvictionEntry>(both);
  on.copy(merged, old, from_old);
  on.copy(merged + from_old, pushed, both - from_old);
  if (num_old != 0 && num_pushed != 0) sort_entries(merged, both, on);
  window = smaller(window, both);

  uint32_t* live = allocate_flags(window, on);
  for_each(window, on, [=] __device__(int64_t i) {
    const EvictionEntry entry = merged[i];
    const int64_t row = row_of_key(shard, entry.key);
    live[i] = (i == 0 || merged[i - 1] < entry) && entry.score <= highest_score && row != kAbsent &&
              *shard.scores.at<int64_t>(row) == entry.score;
  });
  count_flags(live, window, on);
  for_each(window, on, [=] __device__(int64_t i) {
    if (was_set(live, i) && live[i] < n) out[live[i]] = merged[i];
  });

  Report report(4, on);
  Count* results = report.take(4);
  for_each(1, on, [=] __device__(int64_t) {
    EvictionEntry last = live[window] >= n ? out[n - 1] : merged[window - 1];
    const bool past_highest = last.score > highest_score;
    if (past_highest) last = {highest_score, kHighest};
    results[0] = smaller(live[window], n);
    results[1] = past_highest;
    results[2] = first_that_fails(num_old, [&](int64_t i) { return !(last < old[i]); });
    results[3] = first_that_fails(num_pushed, [&](int64_t i) { return !(last < pushed[i]); });
  });
  report.wait();
  queue.first += report[results + 2];
  queue.first_pushed += report[results + 3];
  return {report[results], report[results + 1] != 0};
}

}  // namespace

void set_scores(Shard& shard, const int64_t* rows, const int64_t* scores, int64_t n,
                const Context& on) {
  push_each(shard.queue, n, on, EntryOfRow{shard.keys, rows, scores});
  const Pages stored = shard.scores;
  for_each(n, on, [=] __device__(int64_t i) { *stored.at<int64_t>(rows[i]) = scores[i]; });
}

int64_t pop_lowest(Shard& shard, int64_t n, int64_t highest_score, EvictionEntry* out,
                   const Context& on) {
  Queue& queue = shard.queue;
  if (queue.filled)
    sort_entries(queue.heap + queue.first_pushed, queue.size - queue.first_pushed, on);
  int64_t count = 0, window = n + 64;
  while (count < n) {
    if (!queue.filled || (queue.first == queue.sorted && queue.first_pushed == queue.size)) {
      if (queue.filled && !(queue.bound < EvictionEntry{highest_score, kHighest})) break;
      refill(shard, on);
      continue;
    }
    window = smaller(2 * window, queue.capacity);  // it grows while entries turn out stale
    const Popped popped = pop_from_window(shard, n - count, window, highest_score, out + count, on);
    count += popped.count;
    if (popped.past_highest) break;
  }
  return count;
}

void put_back(Shard& shard, const EvictionEntry* entries, int64_t n, const Context& on) {
  push_each(shard.queue, n, on, EntryInList{entries});
}

}  // namespace dynemb::cuda
