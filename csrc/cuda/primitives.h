// Scans and sorts, by CUB. They are compiled once, in primitives.cu.
#pragma once

#include "common/shard.h"
#include "cuda/context.h"

namespace dynemb::cuda {

// Positions in a scan or a sort are 32-bit. Throws if n of them do not fit.
void check_positions(int64_t n);

// Room for n flags, each 0 or 1.
uint32_t* allocate_flags(int64_t n, const Context& on);
// Replaces each flag by the number of set flags before it, and puts the total at flags[n].
void count_flags(uint32_t* flags, int64_t n, const Context& on);

// After `count_flags`: whether flag i was set.
__device__ inline bool was_set(const uint32_t* before, int64_t i) {
  return before[i + 1] != before[i];
}

// A stable sort of values by their keys, none of which is above `highest`. Returns the sorted keys.
const uint32_t* sort_by_key(const uint32_t* keys, const uint32_t* values, uint32_t* sorted_values,
                            int64_t n, int64_t highest, const Context& on);

// An item of one of several lists that lie in one array, and are sorted in one call.
struct ListItem {
  int64_t list;
  EvictionEntry entry;
};

// Sorts by list, and within a list by entry.
void sort_lists(ListItem* items, int64_t n, const Context& on);

}  // namespace dynemb::cuda
