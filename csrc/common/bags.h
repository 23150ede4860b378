// Pooling on the owner. A feature's bags are split into one part for each owner of its table.
//
// The host passes these structs in arrays, which kernels/bags.py fills. So each field has 64 bits.
#pragma once

#include "common/batch.h"

namespace dynemb {

// What an owner is told of one part.
struct PartHeader {
  int64_t num_ids, num_bags, flags;
};

// Where `split_bags` writes one feature. Each array has the parts one after another, by owner.
struct Split {
  int64_t table;  // its column in the handshake's counts
  int64_t flags;  // for the headers
  PartHeader* headers;
  int64_t* ids;
  int64_t* scores;
  float* weights;
  int32_t* bounds;     // [owners, num_bags + 1], from the start of each part
  int32_t* bag_sizes;  // [num_bags] the ids of each bag that are not padding; may be null

  DYNEMB_INLINE void move_id(const Feature& f, int64_t from, int64_t to) const {
    ids[to] = f.ids[from];
    if (f.scores) scores[to] = f.scores[from];
    if (f.weights) weights[to] = f.weights[from];
  }
};

// What a part adds to its table's count in the handshake: its ids in the high half, and in the low
// half the 8-byte words that it takes in the message.
DYNEMB_INLINE int64_t handshake_count(const Feature& f, int64_t num_ids) {
  const int64_t scores = f.scores ? num_ids : 0, weights = f.weights ? (num_ids + 1) / 2 : 0;
  const int64_t header = sizeof(PartHeader) / 8, bounds = (f.num_bags + 2) / 2;
  return num_ids << 32 | (header + num_ids + scores + weights + bounds);
}

// A part on its owner. Its ids are a run of those of a feature that has been given slots.
struct Part {
  int64_t feature, first_id, num_ids, num_bags, mean, counted;
  const int64_t* scores;
  const float* weights;
  int32_t* bounds;
  float* rows;  // [num_bags, dim] its output in forward, and its gradient in backward
};

// Parts as the arguments of `pool` and `accumulate`.
struct PartFeatures {
  Features features;
  std::vector<float*> rows;

  PartFeatures(const Features& whole, const Part* parts, int64_t n) {
    for (const Part* part = parts; part != parts + n; ++part) {
      Feature& f = features.emplace_back(whole[part->feature]);
      f.pooling = part->mean ? Pooling::kMean : Pooling::kSum;
      f.num_ids = part->num_ids, f.num_bags = part->num_bags, f.counted = part->counted;
      f.scores = part->scores, f.weights = part->weights, f.bounds = part->bounds;
      f.slots += part->first_id;
      rows.push_back(part->rows);
    }
  }

  std::vector<const float*> grads() const { return {rows.begin(), rows.end()}; }
};

// The target of each part, from that of each feature.
inline Sets targets_of(const Part* parts, int64_t n, const Sets& targets) {
  Sets result;
  for (int64_t i = 0; i < n; ++i) result.push_back(targets[parts[i].feature]);
  return result;
}

// One job of `copy_segments`. Its addresses and size are multiples of 4.
struct SegmentCopy {
  uint32_t* to;
  const uint32_t* from;
  int64_t bytes;
};

// One job of `sum_rows`. It takes the next `num_terms` of the terms, and `out` may be the first.
struct RowSum {
  float* out;
  int64_t num_rows, dim, num_terms;
  const int32_t* divisors;  // one for each row, where 0 counts as 1; may be null

  DYNEMB_INLINE float divisor(int64_t row) const {
    return divisors[row] > 1 ? static_cast<float>(divisors[row]) : 1.0f;
  }
};

}  // namespace dynemb
