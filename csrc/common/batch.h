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

// The numbers that `dedup_and_route` leaves for the host, in one array on its device. The array
// starts as that of `route_gradients` does: how many slots are listed, and how many in each
// segment.
template <class Number>
struct DedupReport {
  Number *routes, *bad_offset;
  Number* added;       // for each set, new slots that its size does not count yet
  Number* copies;      // for each set, how many rows `copy_local_rows` will write
  Number* borrowed;    // for each set, 1 more than the last slot of its parent that it uses
  Number* last_slots;  // for each feature, 1 more than its highest slot
  int64_t size;

  DedupReport(Number* numbers, int64_t world, int64_t sets, int64_t features)
      : routes(numbers),
        bad_offset(routes + 1 + world * sets),
        added(bad_offset + 1),
        copies(added + sets),
        borrowed(copies + sets),
        last_slots(borrowed + sets),
        size(last_slots + features - numbers) {}
};

// A bad offset as one number, of which the first is the highest as an unsigned one. 0 is none.
DYNEMB_INLINE int64_t encode_bad_offset(int64_t feature, int64_t position) {
  return ~(feature << 32 | position);
}

inline std::pair<int64_t, int64_t> decode_bad_offset(int64_t code) {
  if (code == 0) return {-1, -1};
  return {~code >> 32, ~code & 0xffffffff};
}

struct DedupResult {
  std::pair<int64_t, int64_t> bad_offset;  // the first one's feature and position, or (-1, -1)
  std::vector<int64_t> copies;
  std::vector<int64_t> borrowed;  // for each set, the last slot of its parent that it uses, or -1
};

// Takes in the host's copy of a report. Until then, no kernel may use the sets.
inline DedupResult finish_dedup(Features& features, const Sets& sets, int world,
                                const int64_t* numbers) {
  const DedupReport report(numbers, world, sets.size(), features.size());
  DedupResult result{decode_bad_offset(*report.bad_offset), {report.copies, report.borrowed}, {}};
  for (size_t t = 0; t < sets.size(); ++t) {
    sets[t]->size += report.added[t];
    result.borrowed.push_back(report.borrowed[t] - 1);
  }
  for (size_t i = 0; i < features.size(); ++i) {
    features[i].last_slot = static_cast<int32_t>(report.last_slots[i] - 1);
  }
  return result;
}

}  // namespace dynemb
