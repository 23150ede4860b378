// A message has one segment for each rank and working set, in that order.
#pragma once

#include "cpu/kernels.h"
#include "cpu/launch.h"

namespace dynemb::cpu {

// Calls to(rank) for each rank that holds the key's row or part of it. A rank keeps whole rows.
template <class To>
void for_each_holder(const Spread& spread, int64_t key, bool keep_own, const To& to) {
  if (spread.by_columns) {
    for (int part = 0; part < spread.count; ++part) to(spread.first + part);
  } else if (const int owner = spread.owner(key); !keep_own || owner != spread.rank) {
    to(owner);
  }
}

// A counting sort of slots by rank. first(set) is where a set's candidates begin, and
// send(t, slot, to) calls to(rank) for each rank that the slot goes to.
template <class First, class Send, class Place>
void sort_by_rank(const Sets& sets, int world, int64_t* counts, const First& first,
                  const Send& send, const Place& place) {
  const int64_t tables = sets.size();
  const auto visit = [&](const auto& action) {
    for (int64_t t = 0; t < tables; ++t) {
      const WorkingSet& set = *sets[t];
      for (int64_t slot = first(set); slot < set.size; ++slot) {
        send(t, slot, [&](int rank) { action(set, slot, rank * tables + t); });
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
