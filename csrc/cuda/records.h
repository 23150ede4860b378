// Reads, moves and erases the records of a shard's fields.
#pragma once

#include <vector>

#include "cuda/rows.h"

namespace dynemb::cuda {

// Records are made of 16-bit units or wider ones.
__device__ inline void copy_record(void* to, const void* from, int64_t bytes, Team team) {
  for_columns<uint16_t>(bytes / 2, team, [&](auto columns) {
    columns.put(static_cast<uint16_t*>(to), columns.fetch(static_cast<const uint16_t*>(from)));
  });
}

__device__ inline void move_record(const Pages& pages, int64_t to, int64_t from, Team team) {
  if (pages.row_bytes == 0) return;
  copy_record(pages.at<char>(to), pages.at<char>(from), pages.row_bytes, team);
}

__device__ inline void swap_records(const Pages& pages, int64_t row, int64_t other, Team team) {
  for_columns<uint16_t>(pages.row_bytes / 2, team, [&](auto columns) {
    uint16_t *a = pages.at<uint16_t>(row), *b = pages.at<uint16_t>(other);
    const auto of_a = columns.fetch(a), of_b = columns.fetch(b);
    columns.put(a, of_b);
    columns.put(b, of_a);
  });
}

inline int team_for_records(const Pages& pages) { return team_for(divide_up(pages.row_bytes, 16)); }

// One column of a key's stored row, or of its initial value.
template <class Element>
__device__ float weight_of(const Shard& shard, int64_t key, int64_t row, int64_t c) {
  if (row >= 0) return to_float(shard.weights.at<Element>(row)[c]);
  const Init& init = shard.init;
  const uint64_t seed = row_seed(init, key);
  const uint32_t column = shard.first_column + c;
  return to_float(round_to<Element>(init.bell ? initial_value<true>(init, seed, column)
                                              : initial_value<false>(init, seed, column)));
}

// Distinct keys that a shard has, `stride` apart.
struct Erasure {
  Shard* shard;
  const int64_t* keys;
  int64_t stride, count;
};

// Erases from all the shards in the same launches. It does not wait.
void erase_stored(const std::vector<Erasure>& erasures, const Context& on);

}  // namespace dynemb::cuda
