// The forward and backward of a lookup, on the rank that asked.
#include <unordered_map>

#include "cpu/kernels.h"
#include "cpu/launch.h"
#include "cpu/rows.h"

namespace dynemb::cpu {
namespace {

int64_t dim_of(const Feature& f) { return f.set->shard->dim; }

int64_t num_winners(const Feature& f) {
  return f.pooling == Pooling::kMax ? f.num_bags * dim_of(f) : 0;
}

// The features that write to each set, in order. Only features of different sets may run at once.
template <class SetOf>
std::vector<std::vector<int64_t>> group_by_set(int64_t features, const SetOf& set_of) {
  std::vector<std::vector<int64_t>> groups;
  std::unordered_map<const WorkingSet*, size_t> known;
  for (int64_t i = 0; i < features; ++i) {
    if (set_of(i) == nullptr) continue;
    const auto [entry, added] = known.try_emplace(set_of(i), groups.size());
    if (added) groups.emplace_back();
    groups[entry->second].push_back(i);
  }
  return groups;
}

int64_t total_ids(const Features& features) {
  int64_t total = 0;
  for (const Feature& f : features) total += f.num_ids;
  return total;
}

// Ranges of output rows.
void add_outputs(Ranges& ranges, int64_t job, const Feature& f) {
  if (f.pooling == Pooling::kNone) return ranges.add(job, 0, f.num_ids);
  ranges.add(job, 0, f.num_bags, f.num_ids / std::max<int64_t>(f.num_bags, 1) + 1);
}

// Gives slots to the ids for which skip(i) is false.
template <class KeyAt, class Skip>
void assign_unless(WorkingSet& set, int64_t n, const KeyAt& key_at, const Skip& skip,
                   int32_t* slots) {
  int64_t kept[kBlock];
  for (int64_t i = 0; i < n;) {
    int64_t count = 0;
    for (; i < n && count < kBlock; ++i) {
      slots[i] = kPadding;
      kept[count] = i;
      count += !skip(i);
    }
    assign_each(
        set, count, [&](int64_t k) { return key_at(kept[k]); },
        [&](int64_t k, int32_t slot) { slots[kept[k]] = slot; });
  }
}

void assign_feature(Feature& f) {
  if (f.pooling != Pooling::kNone) {
    if (f.num_offsets > f.num_bags) f.num_ids = f.offsets[f.num_bags];
    if (f.num_bags == 0) f.num_ids = 0;
    std::copy_n(f.offsets, f.num_bags, f.bounds);
    f.bounds[f.num_bags] = static_cast<int32_t>(f.num_ids);
  }
  const int64_t* ids = f.ids;
  int32_t* slots = f.slots;
  const auto key_at = [=](int64_t i) { return ids[i]; };
  if (f.has_padding) {
    assign_unless(*f.set, f.num_ids, key_at, [&](int64_t i) { return ids[i] == f.padding; }, slots);
  } else {
    assign_each(*f.set, f.num_ids, key_at, [=](int64_t i, int32_t slot) { slots[i] = slot; });
  }
  int32_t last = kPadding;
  for (int64_t i = 0; i < f.num_ids; ++i) last = std::max(last, slots[i]);
  f.last_slot = last;
}

// The row of id i, or null for padding. Starts loading a later one.
template <class Element>
const Element* row_of(const Feature& f, int64_t i, int64_t dim) {
  const int32_t ahead = f.slots[std::min(i + kAhead, f.num_ids - 1)];
  if (ahead != kPadding) prefetch(f.set->addresses[ahead], dim * sizeof(Element));
  if (f.slots[i] == kPadding) return nullptr;
  return static_cast<const Element*>(f.set->addresses[f.slots[i]]);
}

inline int64_t bag_size(const Feature& f, int64_t bag) {
  const int32_t *begin = f.slots + f.bounds[bag], *end = f.slots + f.bounds[bag + 1];
  return end - begin - (f.has_padding ? std::count(begin, end, kPadding) : 0);
}

template <class Element>
void sum_bag(const Feature& f, int64_t bag, int64_t dim, float* __restrict out) {
  for (int64_t c = 0; c < dim; ++c) out[c] = 0;
  for (int64_t i = f.bounds[bag]; i < f.bounds[bag + 1]; ++i) {
    const Element* row = row_of<Element>(f, i, dim);
    if (row == nullptr) continue;
    const float weight = f.weights ? f.weights[i] : 1.0f;
#pragma omp simd
    for (int64_t c = 0; c < dim; ++c) out[c] += weight * to_float(row[c]);
  }
  if (f.pooling != Pooling::kMean) return;
  const float size = static_cast<float>(std::max<int64_t>(bag_size(f, bag), 1));
  for (int64_t c = 0; c < dim; ++c) out[c] /= size;
}

// As in torch, the first of equal values wins, and an empty bag gives zeros.
template <class Element>
void max_bag(const Feature& f, int64_t bag, int64_t dim, float* __restrict out) {
  int32_t* winners = f.winners + bag * dim;
  std::fill_n(out, dim, 0.0f);
  std::fill_n(winners, dim, kPadding);
  for (int64_t i = f.bounds[bag]; i < f.bounds[bag + 1]; ++i) {
    const Element* row = row_of<Element>(f, i, dim);
    if (row == nullptr) continue;
    const int32_t position = static_cast<int32_t>(i);
#pragma omp simd
    for (int64_t c = 0; c < dim; ++c) {
      const bool wins = (winners[c] == kPadding) | (to_float(row[c]) > out[c]);
      out[c] = wins ? to_float(row[c]) : out[c];
      winners[c] = wins ? position : winners[c];
    }
  }
}

// Threads share a set by taking blocks of slots, so each slot's sum keeps the order of its ids.
struct Share {
  uint32_t part, parts;  // parts is a power of two
  bool has(int32_t slot) const { return slot != kPadding && ((slot >> 4) & (parts - 1)) == part; }
};

// `slots` are the ids' slots in `target`.
inline void accumulate_feature(const Feature f, const WorkingSet target, const int32_t* slots,
                               const float* grad, int64_t dim, Share share) {
  const auto add = [&](int64_t i, const auto& term) {
    const int32_t ahead = slots[std::min(i + kAhead, f.num_ids - 1)];
    if (share.has(ahead)) prefetch(target.sums + ahead * dim, dim * 4);
    if (!share.has(slots[i])) return;
    add_gradient(target, slots[i], f.counted, f.scores ? f.scores[i] : kNoScore, dim, term);
  };
  if (f.pooling == Pooling::kNone) {
    for (int64_t i = 0; i < f.num_ids; ++i) add(i, [&](int64_t c) { return grad[i * dim + c]; });
    return;
  }
  for (int64_t bag = 0; bag < f.num_bags; ++bag, grad += dim) {
    const float mean = f.pooling == Pooling::kMean ? 1.0f / bag_size(f, bag) : 1.0f;
    for (int64_t i = f.bounds[bag]; i < f.bounds[bag + 1]; ++i) {
      if (f.pooling == Pooling::kMax) {
        const int32_t* winners = f.winners + bag * dim;
        const int32_t position = static_cast<int32_t>(i);
        add(i, [&](int64_t c) { return winners[c] == position ? grad[c] : 0.0f; });
      } else {
        const float weight = f.weights ? f.weights[i] : mean;
        add(i, [&](int64_t c) { return weight * grad[c]; });
      }
    }
  }
}

}  // namespace

std::pair<int64_t, int64_t> check_offsets(const Features& features) {
  for (size_t job = 0; job < features.size(); ++job) {
    const Feature& f = features[job];
    for (int64_t i = 0; i < f.num_offsets; ++i) {
      const int64_t low = i ? f.offsets[i - 1] : 0, high = i ? f.num_ids : 0;
      if (f.offsets[i] < low || f.offsets[i] > high) return {job, i};
    }
  }
  return {-1, -1};
}

int64_t scratch_size(const Features& features) {
  int64_t size = 0;
  for (const Feature& f : features) size += f.num_ids + f.num_bags + 1 + num_winners(f);
  return size;
}

void assign(Features& features, int32_t* scratch, int threads) {
  for (Feature& f : features) {
    f.slots = scratch;
    f.bounds = f.slots + f.num_ids;
    f.winners = f.bounds + f.num_bags + 1;
    scratch = f.winners + num_winners(f);
  }
  const auto groups = group_by_set(features.size(), [&](int64_t i) { return features[i].set; });
  for_each_task(groups.size(), threads_for(total_ids(features), threads), [&](int64_t g) {
    for (int64_t i : groups[g]) run_vectorised([&] { assign_feature(features[i]); });
  });
}

void pool(const Features& features, const std::vector<float*>& outputs, int threads) {
  Ranges ranges;
  for (size_t job = 0; job < features.size(); ++job) add_outputs(ranges, job, features[job]);
  ranges.run(threads, [&](Range r) {
    run_on_rows(*features[r.job].set->shard, [&](int64_t dim, auto element) {
      using Element = decltype(element);
      const Feature f = features[r.job];
      for (int64_t i = r.begin; i < r.end; ++i) {
        float* out = outputs[r.job] + i * dim;
        if (f.pooling == Pooling::kMax) {
          max_bag<Element>(f, i, dim, out);
        } else if (f.pooling != Pooling::kNone) {
          sum_bag<Element>(f, i, dim, out);
        } else if (const Element* row = row_of<Element>(f, i, dim)) {
          copy_row(out, row, dim);
        } else {
          std::fill_n(out, dim, 0.0f);
        }
      }
    });
  });
}

void accumulate(const Features& features, const std::vector<const float*>& grads,
                const Sets& targets, int threads) {
  std::vector<std::vector<int32_t>> moved(features.size());
  for (size_t job = 0; job < features.size(); ++job) {
    const Feature& f = features[job];
    if (grads[job] == nullptr || targets[job] == f.set) continue;
    moved[job].resize(f.num_ids);
    assign_unless(
        *targets[job], f.num_ids, [&](int64_t i) { return f.set->keys[f.slots[i]]; },
        [&](int64_t i) { return f.slots[i] == kPadding; }, moved[job].data());
  }
  const auto groups =
      group_by_set(features.size(), [&](int64_t i) { return grads[i] ? targets[i] : nullptr; });
  threads = threads_for(total_ids(features), threads);
  uint32_t parts = 1;
  while (!groups.empty() && 2 * parts * groups.size() <= static_cast<size_t>(threads)) parts *= 2;
  for_each_task(groups.size() * parts, threads, [&](int64_t task) {
    const Share share{static_cast<uint32_t>(task % parts), parts};
    for (int64_t job : groups[task / parts]) {
      const Feature& f = features[job];
      const int32_t* slots = targets[job] == f.set ? f.slots : moved[job].data();
      run_at_width(dim_of(f), [&](int64_t dim) {
        accumulate_feature(f, *targets[job], slots, grads[job], dim, share);
      });
    }
  });
}

void weight_gradients(const Features& features, int64_t job, const float* grad, float* out,
                      int threads) {
  const Feature& f = features[job];
  Ranges ranges;
  add_outputs(ranges, 0, f);
  ranges.run(threads, [&](Range r) {
    run_on_rows(*f.set->shard, [&](int64_t dim, auto element) {
      using Element = decltype(element);
      for (int64_t bag = r.begin; bag < r.end; ++bag) {
        for (int64_t i = f.bounds[bag]; i < f.bounds[bag + 1]; ++i) {
          const Element* row = row_of<Element>(f, i, dim);
          if (row == nullptr) continue;
          out[i] = ordered_sum<float>(
              dim, [&](int64_t c) { return to_float(row[c]) * grad[bag * dim + c]; });
        }
      }
    });
  });
}

}  // namespace dynemb::cpu
