#include "cpu/kernels.h"

namespace dynemb::cpu {

DedupResult dedup_and_route(Features& features, int32_t* scratch, const Sets& sets,
                            const Sets& parents, bool locating, int world, int64_t* counts,
                            int32_t* order, int64_t* keys, int threads) {
  DedupResult result{check_offsets(features), std::vector<int64_t>(sets.size(), 0),
                     std::vector<int64_t>(sets.size(), -1)};
  if (result.bad_offset.first < 0) assign(features, scratch, threads);
  for (size_t t = 0; t < parents.size(); ++t) {
    if (parents[t] != sets[t]) result.borrowed[t] = borrow(*sets[t], *parents[t]);
  }
  if (locating) result.copies = locate(sets, threads);
  if (world > 1) route_keys(sets, world, counts, order, keys);
  return result;
}

}  // namespace dynemb::cpu
