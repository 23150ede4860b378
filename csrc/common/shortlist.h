// A shard's lowest rows in ascending order, and the search in which the ranks find how many of them
// are among the lowest of the whole table. policies/eviction.py runs its rounds.
#pragma once

#include <vector>

#include "common/working_set.h"

namespace dynemb {

// What the host asks of one shard. The lists of all shards share their arrays.
struct Shortlist {
  Shard* shard;
  int64_t excess;   // how many rows must go, on all ranks together
  int64_t horizon;  // rows up to this score have expired; kNoScore if none can
  int64_t wanted;   // it lists at least so many rows, and the expired ones
  int64_t first_entry, room;
  int64_t first_pivot, num_pivots;  // none if this rank decides alone
};
using Shortlists = std::vector<Shortlist>;

DYNEMB_INLINE EvictionEntry last_with_score(int64_t score) { return {score, INT64_MAX}; }

// What the host must know of a GPU's queue to size the work on it. See cuda/queue.h.
struct QueueLengths {
  int64_t pushed, sorted;
  int64_t expired;        // of the sorted entries, stale ones included
  int64_t covered_score;  // the queue has every row up to this score
};

// How far the choice of one shard's evictions has come.
struct Progress {
  QueueLengths queue;
  int64_t listed;
  int64_t expired, lists_all_expired;
  int64_t found;  // all ranks that search together agree on this
  // The entries before `begin` are among the excess, and those from `end` on are not.
  int64_t begin, end;
  EvictionEntry covered;  // every row up to here is listed
};

// How many of the ascending entries are lower than `limit`, or with `inclusive` not higher.
DYNEMB_INLINE int64_t count_below(const EvictionEntry* entries, int64_t n, EvictionEntry limit,
                                  bool inclusive) {
  int64_t low = 0;
  while (low < n) {
    const int64_t middle = (low + n) / 2;
    if (inclusive ? !(limit < entries[middle]) : entries[middle] < limit) {
      low = middle + 1;
    } else {
      n = middle;
    }
  }
  return low;
}

// Fills in all that follows from `listed` and `covered`.
DYNEMB_INLINE void start_search(const Shortlist& list, const EvictionEntry* entries,
                                Progress& progress) {
  const bool expires = list.horizon != kNoScore, alone = list.num_pivots == 0;
  const EvictionEntry horizon = last_with_score(list.horizon);
  progress.expired =
      expires ? count_below(entries + list.first_entry, progress.listed, horizon, true) : 0;
  progress.lists_all_expired = !expires || !(progress.covered < horizon);
  progress.found = alone && progress.listed >= list.excess;
  progress.begin = alone ? list.excess : 0;
  progress.end = progress.listed;
}

// An entry in a form that survives an all-reduce to the maximum. Each word has 32 of its bits below
// a priority that differs between the ranks, so all four words come from the same rank.
struct Pivot {
  int64_t words[4];

  DYNEMB_INLINE static Pivot of(EvictionEntry entry, int64_t priority) {
    const auto word = [=](int64_t bits) { return priority << 32 | (bits & 0xffffffff); };
    return {{word(entry.score >> 32), word(entry.score), word(entry.key >> 32), word(entry.key)}};
  }

  DYNEMB_INLINE bool is_empty() const { return words[0] == 0; }

  DYNEMB_INLINE EvictionEntry entry() const {
    const auto join = [](uint64_t high, uint64_t low) {
      return static_cast<int64_t>(high << 32 | (low & 0xffffffff));
    };
    return {join(words[0], words[1]), join(words[2], words[3])};
  }
};

// This rank's bid for pivot i: one of its undecided entries, which it spreads over the pivots.
DYNEMB_INLINE Pivot propose(const Shortlist& list, const Progress& progress,
                            const EvictionEntry* entries, int64_t i, int rank, int world,
                            int round) {
  const int64_t undecided = progress.end - progress.begin, pivots = list.num_pivots;
  const uint64_t seed = hash(hash(round) + list.excess + list.first_pivot);
  const int64_t turn = (i + hash(seed + rank) % pivots) % pivots;
  if (turn >= undecided) return {};
  const int64_t at = undecided <= pivots ? turn : (2 * turn + 1) * undecided / (2 * pivots);
  const int64_t priority = 1 + (rank + hash(~seed + i) % world) % world;
  return Pivot::of(entries[list.first_entry + progress.begin + at], priority);
}

// A rank that may have unlisted rows below a pivot gives this count. It exceeds any excess.
constexpr int64_t kUncounted = int64_t{1} << 42;

DYNEMB_INLINE int64_t count_up_to(const Shortlist& list, const Progress& progress,
                                  const EvictionEntry* entries, const Pivot& pivot) {
  if (pivot.is_empty()) return 0;
  if (progress.covered < pivot.entry()) return kUncounted;
  return count_below(entries + list.first_entry, progress.listed, pivot.entry(), true);
}

// What one pivot tells of `Progress::begin` and `end`.
struct Verdict {
  int64_t begin, end;
  bool found;
};

// `total` counts the entries of all ranks up to the pivot. The search ends at the last row that
// goes, or at the first that stays.
DYNEMB_INLINE Verdict judge(const Shortlist& list, int64_t listed, const EvictionEntry* entries,
                            const Pivot& pivot, int64_t total) {
  if (pivot.is_empty()) return {0, listed, false};
  const bool goes = total <= list.excess, found = total == list.excess + !goes;
  const int64_t cut = count_below(entries + list.first_entry, listed, pivot.entry(), goes);
  return {goes || found ? cut : 0, !goes || found ? cut : listed, found};
}

}  // namespace dynemb
