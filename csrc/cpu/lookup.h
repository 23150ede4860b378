// What the kernels of a lookup's forward and backward share.
#pragma once

#include <unordered_map>

#include "cpu/kernels.h"
#include "cpu/launch.h"

namespace dynemb::cpu {

inline int64_t dim_of(const Feature& f) { return f.set->shard->dim; }

inline int64_t total_ids(const Features& features) {
  int64_t total = 0;
  for (const Feature& f : features) total += f.num_ids;
  return total;
}

// The ids of a bag that are not padding.
inline int64_t bag_size(const Feature& f, int64_t bag) {
  const int32_t *begin = f.slots + f.bounds[bag], *end = f.slots + f.bounds[bag + 1];
  return end - begin - (f.has_padding ? std::count(begin, end, kPadding) : 0);
}

// Groups of features that may run at once: those that write to each set, in order. For one thread,
// they all make one group.
template <class SetOf>
std::vector<std::vector<int64_t>> group_by_set(int64_t features, int threads, const SetOf& set_of) {
  std::vector<std::vector<int64_t>> groups;
  std::unordered_map<const WorkingSet*, size_t> known;
  for (int64_t i = 0; i < features; ++i) {
    if (set_of(i) == nullptr) continue;
    const auto [entry, added] = known.try_emplace(threads > 1 ? set_of(i) : nullptr, groups.size());
    if (added) groups.emplace_back();
    groups[entry->second].push_back(i);
  }
  return groups;
}

}  // namespace dynemb::cpu
