// Kernels that reach several shards by key.
#include "cpu/kernels.h"
#include "cpu/launch.h"
#include "cpu/probing.h"
#include "cpu/rows.h"

namespace dynemb::cpu {
namespace {

std::vector<int64_t> starts_of(const std::vector<int64_t>& counts) {
  std::vector<int64_t> starts{0};
  for (const int64_t count : counts) starts.push_back(starts.back() + count);
  return starts;
}

// Runs body(t, i, key, row, Element{}) for key i of shard t, with its row or kAbsent.
template <class Body>
void for_each_record(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                     const int64_t* keys, int threads, const Body& body) {
  const std::vector<int64_t> starts = starts_of(counts);
  Ranges ranges;
  for (size_t t = 0; t < shards.size(); ++t) ranges.add(t, 0, counts[t]);
  ranges.run(threads, [&](Range r) {
    const Shard& shard = *shards[r.job];
    const int64_t n = r.end - r.begin, *mine = keys + starts[r.job] + r.begin;
    int64_t rows[kGrain];
    find_all(shard.index, n, [&](int64_t i) { return mine[i]; }, rows);
    run_on_rows(shard, [&](int64_t, auto element) {
      for (int64_t i = 0; i < n; ++i) {
        const int64_t ahead = rows[std::min(i + kRowsAhead, n - 1)];
        if (ahead != kAbsent) prefetch(shard.weights.at<char>(ahead), shard.weights.row_bytes);
        body(r.job, r.begin + i, mine[i], rows[i], element);
      }
    });
  });
}

}  // namespace

void find_in_shards(const std::vector<Shard*>& shards, const int64_t* places, const int64_t* keys,
                    int64_t n, Found* found, int threads) {
  Ranges ranges;
  ranges.add(0, 0, n);
  ranges.run(threads, [&](Range r) {
    for (int64_t i = r.begin; i < r.end; ++i) {
      const int64_t ahead = std::min(i + kEntriesAhead, r.end - 1);
      const Index& later = shards[places[ahead]]->index;
      prefetch(later.buckets + later.home(keys[ahead]));
      const Shard& shard = *shards[places[i]];
      found[i] = found_at(shard, shard.index.find(keys[i], shard.index.home(keys[i])));
    }
  });
}

void read_records(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                  const int64_t* keys, const std::vector<float*>& weights,
                  const std::vector<float*>& states, int threads) {
  for_each_record(shards, counts, keys, threads,
                  [&](int64_t t, int64_t i, int64_t key, int64_t row, auto element) {
                    using Element = decltype(element);
                    const Shard& shard = *shards[t];
                    const int64_t width = shard.state.row_bytes / 4;
                    float *weight = weights[t] + i * shard.dim, *state = states[t] + i * width;
                    if (row == kAbsent) {
                      initialise_row(shard, key, weight);
                      for (int64_t c = 0; c < shard.dim; ++c)
                        weight[c] = to_float(round_to<Element>(weight[c]));
                      std::fill_n(state, width, shard.initial_state);
                    } else {
                      copy_row(weight, shard.weights.at<Element>(row), shard.dim);
                      if (width != 0) copy_row(state, shard.state.at<float>(row), width);
                    }
                  });
}

void write_records(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                   const std::vector<int64_t>&, const int64_t* keys,
                   const std::vector<float*>& weights, const std::vector<float*>& states,
                   const int64_t* scores, const std::vector<int64_t>& times, int threads) {
  const std::vector<int64_t> starts = starts_of(counts);
  for_each_task(shards.size(), threads_for(starts.back(), threads), [&](int64_t t) {
    std::vector<int64_t> rows(counts[t]);
    insert(*shards[t], keys + starts[t], counts[t], rows.data());
    if (shards[t]->scores.row_bytes == 0) return;
    set_scores(*shards[t], rows.data(), scores + starts[t], counts[t]);
  });
  for_each_record(shards, counts, keys, threads,
                  [&](int64_t t, int64_t i, int64_t key, int64_t row, auto element) {
                    using Element = decltype(element);
                    const Shard& shard = *shards[t];
                    const int64_t width = shard.state.row_bytes / 4;
                    const float* from = weights[t] + i * shard.dim;
                    Element* to = shard.weights.at<Element>(row);
                    for (int32_t c = 0; c < shard.dim; ++c)
                      to[c] = rounded_average<Element>(shard, key, c, times[t], from[c]);
                    if (states[t] != nullptr)
                      copy_row(shard.state.at<float>(row), states[t] + i * width, width);
                  });
}

void erase_from_shards(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                       const int64_t* keys) {
  for (size_t t = 0; t < shards.size(); keys += counts[t++]) erase(*shards[t], keys, counts[t]);
}

void forget_rows(const Sets& sets) {
  for (const WorkingSet* set : sets) {
    for (int64_t slot = 0; slot < set->size; ++slot) forget_row(*set, slot);
  }
}

}  // namespace dynemb::cpu
