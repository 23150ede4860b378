// What admission, scoring and the tiers do with one key, and the jobs that the host gives them.
#pragma once

#include "common/working_set.h"

namespace dynemb {

// The keys of one table's step on their owner. With these the host sizes the whole update.
struct KeyCounts {
  int64_t absent = 0, stored = 0;    // of the keys with a counted use
  int64_t in_host_tier = 0;          // of the touched rows
  int64_t highest_score = kNoScore;  // that a counted use has supplied
  // Admission fills these in. All three are among the absent keys.
  int64_t refused = 0;
  int64_t first_refused = 0;   // they get an admission count
  int64_t admitted_later = 0;  // they give theirs up
};

// Whether a slot has a counted use, and no row.
DYNEMB_INLINE bool is_new(const WorkingSet& set, int64_t slot) {
  return (set.uses[slot] > 1) & (set.rows[slot] == kAbsent);
}

// Whether a slot has a gradient, and a row that it goes to.
DYNEMB_INLINE bool has_update(const WorkingSet& set, int64_t slot) {
  return (set.uses[slot] != 0) & (set.rows[slot] >= 0);
}

struct Admission {
  WorkingSet* set;
  Shard* counts;  // of the refused keys: a weight is their uses, and a score the step of the last
  int64_t min_uses;
  int64_t step;
};

// A new key's uses in all steps. `row` is that of its admission count, or kAbsent.
DYNEMB_INLINE int64_t total_uses(const WorkingSet& set, int64_t slot, const Shard& counts,
                                 int64_t row) {
  const float earlier = row == kAbsent ? 0.0f : *counts.weights.at<float>(row);
  return set.uses[slot] - 1 + static_cast<int64_t>(earlier);
}

struct Scoring {
  WorkingSet* set;
  bool by_uses;  // as LFU does; all others go by time
  int64_t now;
  int64_t first_new_row;
};

// The score of a slot's row after its counted uses.
DYNEMB_INLINE int64_t next_score(const Scoring& scoring, const WorkingSet& set, int64_t slot,
                                 int64_t old) {
  if (scoring.by_uses) return old + set.uses[slot] - 1;
  const int64_t time = set.scores[slot] == kNoScore ? scoring.now : set.scores[slot];
  return set.rows[slot] >= scoring.first_new_row || time > old ? time : old;
}

// The host rows that a step has used contend with some device rows, their rivals.
struct Promotion {
  WorkingSet* set;
  int64_t period;     // use counts are halved from one to the next
  int64_t host_rows;  // how many the step has used
  int64_t first_rival, rivals;

  DYNEMB_INLINE int64_t rival(const Shard& shard, int64_t i) const {
    return (first_rival + i) % shard.weights.device_rows;
  }
};

// A use count is stored below the period of its last use, and halved when it is read.
constexpr int kUseCountBits = 32;
constexpr int64_t kMaxUseCount = (int64_t{1} << kUseCountBits) - 1;

DYNEMB_INLINE int64_t use_count(const Shard& shard, int64_t row, int64_t period) {
  const int64_t stored = *shard.use_counts.at<int64_t>(row);
  const int64_t age = period - (stored >> kUseCountBits);
  return age >= kUseCountBits ? 0 : (stored & kMaxUseCount) >> (age < 0 ? 0 : age);
}

// Adds a touched slot's uses to the count of its row, and gives the sum.
DYNEMB_INLINE int64_t add_uses(const WorkingSet& set, const Shard& shard, int64_t slot,
                               int64_t period) {
  const int64_t row = set.rows[slot], uses = set.uses[slot] > 1 ? set.uses[slot] - 1 : 1;
  const int64_t sum = use_count(shard, row, period) + uses;
  const int64_t count = sum < kMaxUseCount ? sum : kMaxUseCount;
  *shard.use_counts.at<int64_t>(row) = count + (period << kUseCountBits);
  return count;
}

// It takes a clear lead, or rows with about equal counts would change places in every step.
DYNEMB_INLINE bool displaces(int64_t hot, int64_t cold) { return hot > 2 * cold + 1; }

// Adds up the parts' squares of a column-wise row, in rank order. `starts` has each rank's place in
// the message, or -1 if that rank has no part.
DYNEMB_INLINE float sum_of_parts(const float* message, const int64_t* starts, int world,
                                 int64_t slot) {
  float sum = 0;
  for (int rank = 0; rank < world; ++rank) {
    if (starts[rank] >= 0) sum += message[starts[rank] + slot];
  }
  return sum;
}

}  // namespace dynemb
