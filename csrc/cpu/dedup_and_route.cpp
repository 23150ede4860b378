#include <algorithm>
#include <numeric>

#include "cpu/kernels.h"

namespace dynemb::cpu {

void dedup_and_route(Features& features, int32_t* scratch, const Sets& sets, const Sets& parents,
                     bool locating, int world, int64_t* numbers, int32_t* order, int64_t* keys,
                     int threads) {
  const DedupReport report(numbers, world, sets.size(), features.size());
  std::fill_n(numbers, report.size, 0);
  if (const auto [feature, position] = check_offsets(features); feature >= 0) {
    *report.bad_offset = encode_bad_offset(feature, position);
  } else {
    assign(features, scratch, threads);  // it raises the sets' sizes itself
  }
  for (size_t i = 0; i < features.size(); ++i) report.last_slots[i] = features[i].last_slot + 1;
  for (size_t t = 0; t < parents.size(); ++t) {
    if (parents[t] != sets[t]) report.borrowed[t] = borrow(*sets[t], *parents[t]) + 1;
  }
  if (locating) std::copy_n(locate(sets, threads).begin(), sets.size(), report.copies);
  if (world > 1) {
    route_keys(sets, world, report.routes + 1, order, keys);
    *report.routes = std::accumulate(report.routes + 1, report.bad_offset, int64_t{0});
  }
}

}  // namespace dynemb::cpu
