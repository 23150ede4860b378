// A message has one segment for each rank and working set, in that order.
#pragma once

#include "cpu/kernels.h"
#include "cpu/launch.h"

namespace dynemb::cpu {

// A counting sort of slots by the ranks that hold their rows. first(set) is where a set's
// candidates begin, goes(t, set, slot) picks among them, and place(at, set, slot) lists one.
template <class First, class Goes, class Place>
void sort_by_rank(const Sets& sets, int world, int64_t* counts, const First& first,
                  const Goes& goes, const Place& place) {
  const int64_t tables = sets.size();
  std::vector<int32_t> slots;
  std::vector<size_t> ends;
  for (int64_t t = 0; t < tables; ++t) {
    const WorkingSet set = *sets[t];
    for (int64_t begin = first(set); begin < set.size; begin += kGrain) {
      const Selection going({t, begin, std::min(begin + kGrain, set.size)},
                            [&](int64_t slot) { return goes(t, set, slot); });
      slots.insert(slots.end(), going.begin(), going.end());
    }
    ends.push_back(slots.size());
  }
  const auto visit = [&](const auto& action) {
    size_t i = 0;
    for (int64_t t = 0; t < tables; ++t) {
      const WorkingSet set = *sets[t];
      const ShardRanks shard_ranks = set.shard->shard_ranks;
      for (; i < ends[t]; ++i) {
        const int holder =
            shard_ranks.by_columns ? shard_ranks.first : shard_ranks.owner(set.keys[slots[i]]);
        for (int part = 0; part < (shard_ranks.by_columns ? shard_ranks.count : 1); ++part) {
          action(set, slots[i], (holder + part) * tables + t);
        }
      }
    }
  };
  std::fill_n(counts, world * tables, 0);
  visit([&](const WorkingSet&, int64_t, int64_t segment) { ++counts[segment]; });
  std::vector<int64_t> next(world * tables, 0);
  for (size_t i = 1; i < next.size(); ++i) next[i] = next[i - 1] + counts[i - 1];
  visit([&](const WorkingSet& set, int64_t slot, int64_t segment) {
    place(next[segment]++, set, slot);
  });
}

// Where each segment starts, if each of its items takes size(rank, set).
template <class Size>
std::vector<int64_t> segment_starts(int64_t tables, int world, const int64_t* counts,
                                    const Size& size) {
  std::vector<int64_t> starts(world * tables + 1, 0);
  for (int64_t i = 0; i < world * tables; ++i) {
    starts[i + 1] = starts[i] + counts[i] * size(static_cast<int>(i / tables), i % tables);
  }
  return starts;
}

inline Ranges segment_ranges(int64_t segments, const int64_t* counts) {
  Ranges ranges;
  for (int64_t i = 0; i < segments; ++i) ranges.add(i, 0, counts[i]);
  return ranges;
}

}  // namespace dynemb::cpu
