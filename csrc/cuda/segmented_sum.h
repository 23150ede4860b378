// Adds up rows by slot without atomics, so every run gives the same bits.
#pragma once

#include <vector>

#include "common/batch.h"
#include "cuda/launch.h"

namespace dynemb::cuda {

// What one id, or one partial sum, adds to its slot.
struct Term {
  const float* row;
  const int32_t* winners;  // if not null, only the columns in which `position` won count
  int64_t score;
  float weight;
  int32_t position, counted_uses;
};

// A slot's label is `base + slot`, and `none` marks padding. So sets keep their order in the sort.
struct Labels {
  uint32_t base, none;
};

// One set's terms in order of their slots, and where the sums go that are not whole.
struct Level {
  WorkingSet set;
  int64_t dim, size;
  Labels labels;
  const uint32_t *sorted, *order;  // a null order is the terms' own
  const Term* terms;
  uint32_t* next_sorted = nullptr;  // null if the level is one span
  Term* next_terms = nullptr;
  float* next_rows = nullptr;

  __device__ const Term& term(int64_t i) const { return terms[order ? order[i] : i]; }
};

// Adds each level's terms to the gradients, uses and scores of their slots. It does not wait.
void segmented_sum(std::vector<Level> levels, const Context& on);

}  // namespace dynemb::cuda
