// Lists slots by the rank that they go to. A message has one segment for each rank and set.
#pragma once

#include <vector>

#include "common/batch.h"
#include "cuda/context.h"

namespace dynemb::cuda {

// The slots of one set that may be sent: `begin` to `end - 1`.
struct Sender {
  enum What { kUnfetched, kTouched, kTouchedByReplica };

  WorkingSet set;
  ShardRanks shard_ranks;
  What what;
  bool keep_own;
  int64_t begin, end;
  const Count* added;  // slots that the set's size does not count yet; null if there are none
};

// Fills `order`, and `keys` unless it is null. Both have room for every slot that may be sent, once
// for each rank that may get it. `report` gets the number of slots, and then that of each segment.
// It does not wait.
void sort_by_rank(const std::vector<Sender>& senders, int world, int32_t* order, int64_t* keys,
                  Count* report, const Context& on);

}  // namespace dynemb::cuda
