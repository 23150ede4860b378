// Hashing of keys, and the one rule that says which rank owns a key.
#pragma once

#include "common/portability.h"

namespace dynemb {

// One round of SplitMix64. It is a bijection, so distinct keys have distinct hashes.
DYNEMB_INLINE uint64_t hash(uint64_t x) {
  x += 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// A bijective mix in 32 bits, which vector units can multiply.
DYNEMB_INLINE uint32_t hash32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

// Ranks own equal ranges of the hash, so shards are even at any world size.
DYNEMB_INLINE int owner_of(int64_t key, int world) {
  return static_cast<int>(multiply_high(hash(key), world));
}

// A position among `count`. It leans on the low half of the hash, because the keys of one shard
// have their high bits in common.
DYNEMB_INLINE int64_t position_of(int64_t key, int64_t count) {
  const uint64_t h = hash(key);
  return static_cast<int64_t>(multiply_high((h << 32) | (h >> 32), count));
}

// Which of the replicas that hold a key sums its gradient.
DYNEMB_INLINE int summing_replica(int64_t key, int replicas) {
  return static_cast<int>(position_of(key, replicas));
}

// Random bits for one column of a row, from the row's seed.
DYNEMB_INLINE uint32_t column_bits(uint64_t row_seed, uint32_t column) {
  const uint32_t low = static_cast<uint32_t>(row_seed);
  return hash32(hash32(low + column * 0x9e3779b9U) ^ static_cast<uint32_t>(row_seed >> 32));
}

}  // namespace dynemb
