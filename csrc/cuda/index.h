// Changes to a shard's index, by many threads at once. Each thread has a key of its own, and one
// launch makes only one kind of change, so that no search meets a lane that is half written.
#pragma once

#include "common/shard.h"
#include "cuda/launch.h"

namespace dynemb::cuda {

__device__ inline int64_t row_of_key(const Shard& shard, int64_t key) {
  return shard.index.find(key, shard.index.home(key));
}

// The key must be absent, and the index must have room.
__device__ inline void link(const Index& index, int64_t key, int64_t row) {
  for (int64_t b = index.home(key);; b = index.next(b)) {
    Bucket& bucket = index.buckets[b];
    for (int lane = 0; lane < Bucket::kLanes; ++lane) {
      if (bucket.rows[lane] != 0) continue;
      if (atomicCAS(&bucket.rows[lane], 0U, static_cast<uint32_t>(row + 1)) != 0) continue;
      bucket.keys[lane] = key;
      return;
    }
    atomicAdd(&bucket.overflow, 1U);
  }
}

// Gives a stored key another row, or with kAbsent takes it out.
__device__ inline void redirect(const Index& index, int64_t key, int64_t row) {
  for (int64_t b = index.home(key);; b = index.next(b)) {
    Bucket& bucket = index.buckets[b];
    for (int lane = 0; lane < Bucket::kLanes; ++lane) {
      if (bucket.keys[lane] != key || bucket.rows[lane] == 0) continue;
      bucket.rows[lane] = static_cast<uint32_t>(row + 1);
      return;
    }
    if (row == kAbsent) atomicSub(&bucket.overflow, 1U);
  }
}

// Gives an absent key a free row, which the caller must fill.
__device__ inline void append(const Shard& shard, int64_t key, int64_t row) {
  *shard.keys.at<int64_t>(row) = key;
  link(shard.index, key, row);
}

}  // namespace dynemb::cuda
