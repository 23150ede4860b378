// The layout of one rank's part of a table. These are views: torch tensors own the memory.
#pragma once

#include "common/half.h"
#include "common/hash.h"
#include "common/init.h"

namespace dynemb {

constexpr int64_t kAbsent = -1;  // in place of a row number: the key is not stored

// One cache line of the index. All-zero memory is an empty bucket, and emptiness is marked in
// `rows`, so no key is reserved.
struct alignas(64) Bucket {
  static constexpr int kLanes = 5;
  int64_t keys[kLanes];
  uint32_t rows[kLanes];  // the row number plus one
  uint32_t overflow;      // stored keys that found this bucket full; it replaces tombstones
};
static_assert(sizeof(Bucket) == 64);

// Maps a key to its row number.
struct Index {
  Bucket* buckets = nullptr;
  int64_t num_buckets = 0;

  DYNEMB_INLINE int64_t home(int64_t key) const { return position_of(key, num_buckets); }
  DYNEMB_INLINE int64_t next(int64_t b) const { return b + 1 == num_buckets ? 0 : b + 1; }

  DYNEMB_INLINE int64_t find(int64_t key, int64_t b) const {
    for (int64_t probes = 0; probes < num_buckets; ++probes, b = next(b)) {
      const Bucket& bucket = buckets[b];
      uint32_t found = 0;
      for (int lane = 0; lane < Bucket::kLanes; ++lane) {
        found |= bucket.rows[lane] & -static_cast<uint32_t>(bucket.keys[lane] == key);
      }
      if (found != 0 || bucket.overflow == 0) return int64_t{found} - 1;
    }
    return kAbsent;
  }
};

// Fixed-size records in pages of 2^shift, so that growing never copies what is stored. The rows
// below `device_rows` are the device tier. The host tier starts a new page, `gap` rows further.
struct Pages {
  char* const* pages = nullptr;
  int shift = 0;
  int64_t row_bytes = 0;
  int64_t device_rows = INT64_MAX, gap = 0;

  DYNEMB_INLINE bool in_device_tier(int64_t row) const { return 0 <= row && row < device_rows; }

  template <class T>
  DYNEMB_INLINE T* at(int64_t row) const {
    row += row < device_rows ? 0 : gap;
    const int64_t within = row & ((int64_t{1} << shift) - 1);
    return reinterpret_cast<T*>(pages[row >> shift] + within * row_bytes);
  }
};

// A row's place in the order of eviction.
struct EvictionEntry {
  int64_t score, key;

  DYNEMB_INLINE bool operator<(const EvictionEntry& other) const {
    return score < other.score || (score == other.score && key < other.key);
  }
};

// A min-heap with an entry for every row up to `bound`, and stale entries, which a pop skips. When
// it runs dry, one pass over the shard takes in the next rows: a fixed share of them. A GPU lays
// the same memory out as cuda/queue.h says, and keeps the size and the bound there.
struct Queue {
  EvictionEntry* heap = nullptr;
  int64_t capacity = 0;
  int64_t size = 0;
  bool filled = false;  // until then it covers no row
  EvictionEntry bound{};
  int64_t last_evicted = 0;  // how many rows the last eviction took
};

// Which ranks of the shard group hold a table: `count` of them, from `first` on. Each owns a range
// of the keys' hashes or, `by_columns`, some columns of every row.
struct ShardRanks {
  int rank = 0;  // this one
  int first = 0;
  int count = 1;
  bool by_columns = false;

  DYNEMB_INLINE int owner(int64_t key) const {
    return count == 1 ? first : first + owner_of(key, count);
  }
  DYNEMB_INLINE bool owns_row(int64_t key) const { return !by_columns && owner(key) == rank; }

  // The first of `dim` columns that `holder` has, and where they end.
  DYNEMB_INLINE int64_t columns_begin(int holder, int64_t dim) const {
    return by_columns ? dim * (holder - first) / count : 0;
  }
  DYNEMB_INLINE int64_t columns_end(int holder, int64_t dim) const {
    return by_columns ? columns_begin(holder + 1, dim) : dim;
  }
};

// Rows 0 to size - 1 are all in use: erasing a row moves the last one into its place.
struct Shard {
  int64_t dim = 0;
  int32_t first_column = 0;  // of the table, if this shard has only some
  ShardRanks shard_ranks;
  int64_t size = 0;
  Init init{};
  bool zeros_if_missing = false;  // in evaluation
  Index index;
  Pages keys, weights;
  Dtype dtype = Dtype::kFloat32;  // of the weights

  // A shard lacks each of these while its row_bytes is 0.
  Pages state;       // the optimizer's floats
  Pages scores;      // int64
  Pages stamps;      // int32: twice the generation of the last change, plus 1 if that made the row
  Pages use_counts;  // int64: recent uses, which decide the rows of the device tier
  float initial_state = 0;
  int32_t generation = 0;
  Queue queue;

  // A row in a message or a buffer takes whole 4-byte words.
  DYNEMB_INLINE int64_t row_words() const { return (weights.row_bytes + 3) / 4; }

  template <class F>
  DYNEMB_INLINE void for_each_field(const F& f) const {
    f(keys), f(weights), f(state), f(scores), f(stamps), f(use_counts);
  }

  // Fills a new row's score, stamp and use count.
  DYNEMB_INLINE void initialise_marks(int64_t row) const {
    if (scores.row_bytes != 0) *scores.at<int64_t>(row) = 0;
    if (stamps.row_bytes != 0) *stamps.at<int32_t>(row) = 2 * generation + 1;
    if (use_counts.row_bytes != 0) *use_counts.at<int64_t>(row) = 0;
  }

  DYNEMB_INLINE void mark_changed(int64_t row) const {
    if (stamps.row_bytes == 0) return;
    int32_t& stamp = *stamps.at<int32_t>(row);
    if (stamp < 2 * generation) stamp = 2 * generation;
  }
};

}  // namespace dynemb
