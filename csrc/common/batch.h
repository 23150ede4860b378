// What the host passes to the kernels of either back end, and what it gets back.
#pragma once

#include <utility>
#include <vector>

#include "common/working_set.h"

namespace dynemb {

using Sets = std::vector<WorkingSet*>;
struct Features : std::vector<Feature> {};  // a type of its own, so that Python can hold one

inline int64_t num_winners(const Feature& f) {
  return f.pooling == Pooling::kMax ? f.num_bags * f.set->shard->dim : 0;
}

// The 32-bit words that a lookup keeps from its forward to its backward.
inline int64_t scratch_size(const Features& features) {
  int64_t size = 0;
  for (const Feature& f : features) size += f.num_ids + f.num_bags + 1 + num_winners(f);
  return size;
}

// The answer of `dedup_and_route`.
struct DedupResult {
  std::pair<int64_t, int64_t> bad_offset{-1, -1};  // the first one's feature and position
  std::vector<int64_t> copies;    // for each set, how many rows `copy_local_rows` will write
  std::vector<int64_t> borrowed;  // for each set, the last slot of its parent that it uses, or -1
};

}  // namespace dynemb
