// The records of several shards in one array, as a sync of replicas reads and writes them.
#pragma once

#include "common/working_set.h"

namespace dynemb {

// What a shard has for a key.
struct Found {
  int64_t row = kAbsent;
  int64_t score = kNoScore;
  int64_t count = 0;  // the weight, if the shard has one float for a key as admission counts do
};

DYNEMB_INLINE Found found_at(const Shard& shard, int64_t row) {
  if (row == kAbsent) return {};
  Found found{row};
  if (shard.scores.row_bytes != 0) found.score = *shard.scores.at<int64_t>(row);
  if (shard.dim == 1 && shard.dtype == Dtype::kFloat32) {
    const float weight = *shard.weights.at<float>(row);
    if (0 <= weight && weight < 0x1p62f) found.count = static_cast<int64_t>(weight);
  }
  return found;
}

// One column of an average in the type of the shard's rows. It rounds stochastically, or a change
// on one replica of many would always be rounded away. An update at the same time hashes `time`
// itself, so the two roundings are independent.
template <class Element>
DYNEMB_INLINE Element rounded_average(const Shard& shard, int64_t key, int32_t column, int64_t time,
                                      float value) {
  if constexpr (sizeof(Element) == sizeof(float)) {
    return value;
  } else {
    const uint64_t seed = hash(row_seed(shard.init, key) + ~time);
    return round_stochastically<Element>(value, column_bits(seed, shard.first_column + column));
  }
}

// Has a slot's row searched for again.
DYNEMB_INLINE void forget_row(const WorkingSet& set, int64_t slot) {
  if (set.rows[slot] >= kAbsent) set.rows[slot] = kUnknown;
}

}  // namespace dynemb
