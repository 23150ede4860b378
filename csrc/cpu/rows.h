// Operations on one row, and on the index, that several kernels share.
#pragma once

#include <algorithm>

#include "common/half.h"
#include "common/working_set.h"

namespace dynemb::cpu {

// How many rows ahead of their use memory is asked for.
constexpr int64_t kAhead = 8;

// The hardware streams the rest of a long row by itself.
inline void prefetch(const void* row, int64_t bytes) {
  const char* start = static_cast<const char*>(row);
  for (int64_t at = 0; at < std::min<int64_t>(bytes, 512); at += 64) __builtin_prefetch(start + at);
}

template <class To, class From>
void copy_row(To* to, const From* from, int64_t dim) {
#pragma omp simd
  for (int64_t c = 0; c < dim; ++c) {
    if constexpr (std::is_same_v<To, From>) {
      to[c] = from[c];
    } else {
      to[c] = round_to<To>(to_float(from[c]));
    }
  }
}

// The row of a key that is not stored.
template <class Element>
void initialise_row(const Shard& shard, int64_t key, Element* row, bool zeros = false) {
  const Init init = shard.init;
  const uint64_t seed = row_seed(init, key);
  const int32_t dim = static_cast<int32_t>(shard.dim), first = shard.first_column;
  if (zeros) {
    std::fill_n(row, dim, Element{});
  } else if (init.bell) {
    for (int32_t c = 0; c < dim; ++c)
      row[c] = round_to<Element>(initial_value<true>(init, seed, first + c));
  } else {
    for (int32_t c = 0; c < dim; ++c)
      row[c] = round_to<Element>(initial_value<false>(init, seed, first + c));
  }
}

// Fills everything of a new row but its weights.
inline void initialise_state(const Shard& shard, int64_t row) {
  if (shard.state.row_bytes != 0) {
    std::fill_n(shard.state.at<float>(row), shard.state.row_bytes / 4, shard.initial_state);
  }
  if (shard.scores.row_bytes != 0) *shard.scores.at<int64_t>(row) = 0;
  if (shard.stamps.row_bytes != 0) *shard.stamps.at<int32_t>(row) = 2 * shard.generation + 1;
}

inline void mark_changed(const Shard& shard, int64_t row) {
  if (shard.stamps.row_bytes == 0) return;
  int32_t& stamp = *shard.stamps.at<int32_t>(row);
  stamp = std::max(stamp, 2 * shard.generation);
}

// The sum of term(0) to term(n - 1), in an order that is the same at every vector width.
template <class T, class Term>
T ordered_sum(int64_t n, const Term& term) {
  constexpr int kLanes = 16;
  T lanes[kLanes] = {};
  const int64_t whole = n / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
  }
  for (int64_t i = whole; i < n; ++i) lanes[i - whole] += term(i);
  for (int lane = 0; lane < 8; ++lane) lanes[lane] += lanes[lane + 8];
  for (int lane = 0; lane < 4; ++lane) lanes[lane] += lanes[lane + 4];
  return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

// Adds term(column) to a slot's gradient. The first use masks out the garbage that was there,
// which saves zeroing the buffer and costs no branch.
template <class Term>
void add_gradient(const WorkingSet& set, int32_t slot, int64_t counted_uses, int64_t score,
                  int64_t dim, const Term& term) {
  float* sum = set.sums + slot * dim;
  const int64_t uses = set.uses[slot];
  const uint32_t keep = -static_cast<uint32_t>(uses != 0);
  set.uses[slot] = std::max<int64_t>(uses, 1) + counted_uses;
  if (set.scores) set.scores[slot] = uses ? std::max(set.scores[slot], score) : score;
#pragma omp simd
  for (int64_t c = 0; c < dim; ++c) {
    sum[c] = bit_cast<float>(bit_cast<uint32_t>(sum[c]) & keep) + term(c);
  }
}

// Hash tables are probed a block at a time: first all loads are started, then all are used.
constexpr int64_t kBlock = 64;

// Calls found(i, row) for key_at(i), for each i in [begin, end).
template <class KeyAt, class Found>
void find_each(const Index& index, int64_t begin, int64_t end, const KeyAt& key_at,
               const Found& found) {
  int64_t homes[kBlock];
  for (; begin < end; begin += kBlock) {
    const int64_t n = std::min(kBlock, end - begin);
    for (int64_t i = 0; i < n; ++i) {
      homes[i] = index.home(key_at(begin + i));
      __builtin_prefetch(index.buckets + homes[i]);
    }
    for (int64_t i = 0; i < n; ++i) found(begin + i, index.find(key_at(begin + i), homes[i]));
  }
}

// The key must be absent, and the index must have room.
inline void link(const Index& index, int64_t key, int64_t row) {
  for (int64_t b = index.home(key);; b = index.next(b)) {
    Bucket& bucket = index.buckets[b];
    for (int lane = 0; lane < Bucket::kLanes; ++lane) {
      if (bucket.rows[lane] != 0) continue;
      bucket.keys[lane] = key;
      bucket.rows[lane] = static_cast<uint32_t>(row + 1);
      return;
    }
    ++bucket.overflow;
  }
}

// Gives an absent key the next row, which the caller must fill.
inline int64_t append(Shard& shard, int64_t key) {
  const int64_t row = shard.size++;
  *shard.keys.at<int64_t>(row) = key;
  link(shard.index, key, row);
  return row;
}

// The entry that holds the key, or the free one where it belongs.
inline SlotEntry& probe(const WorkingSet& set, int64_t key, uint64_t position) {
  for (;; ++position) {
    SlotEntry& entry = set.entries[position & (set.num_entries - 1)];
    if (entry.epoch != set.epoch || entry.key == key) return entry;
  }
}

// Calls assigned(i, slot) for key_at(i), making slots for new keys in order of appearance. The
// set must have room for n more.
template <class KeyAt, class Assigned>
void assign_each(WorkingSet& shared, int64_t n, const KeyAt& key_at, const Assigned& assigned) {
  WorkingSet set = shared;  // a copy stays in registers, since no store can alias it
  uint64_t positions[kBlock];
  for (int64_t begin = 0; begin < n; begin += kBlock) {
    const int64_t count = std::min(kBlock, n - begin);
    for (int64_t i = 0; i < count; ++i) {
      positions[i] = hash(key_at(begin + i)) & (set.num_entries - 1);
      __builtin_prefetch(set.entries + positions[i]);
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t key = key_at(begin + i);
      SlotEntry& entry = probe(set, key, positions[i]);
      if (entry.epoch != set.epoch) {
        const int32_t slot = static_cast<int32_t>(set.size++);
        entry = {key, slot, set.epoch};
        set.keys[slot] = key;
        set.rows[slot] = kUnknown;
        set.uses[slot] = 0;
      }
      assigned(begin + i, entry.slot);
    }
  }
  shared.size = set.size;
}

}  // namespace dynemb::cpu
