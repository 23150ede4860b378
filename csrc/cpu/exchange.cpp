// Kernels that fill and read the messages between ranks.
#include "cpu/kernels.h"
#include "cpu/launch.h"
#include "cpu/rows.h"

namespace dynemb::cpu {
namespace {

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

Ranges segment_ranges(int64_t segments, const int64_t* counts) {
  Ranges ranges;
  for (int64_t i = 0; i < segments; ++i) ranges.add(i, 0, counts[i]);
  return ranges;
}

Ranges unlocated_ranges(const Sets& sets) {
  Ranges ranges;
  for (size_t t = 0; t < sets.size(); ++t) ranges.add(t, sets[t]->located, sets[t]->size);
  return ranges;
}

template <class Element>
void add_records(const WorkingSet set, const int32_t* slots, const char* records, Range r) {
  const int64_t dim = set.shard->dim;
  const GradientRecord layout(set, dim, sizeof(Element) == 2);
  for (int64_t i = r.begin; i < r.end; ++i) {
    prefetch(set.sums + slots[std::min(i + kAhead, r.end - 1)] * dim, dim * 4);
    const char* record = records + i * layout.bytes;
    const auto* fields = reinterpret_cast<const int64_t*>(record);
    const auto* row = reinterpret_cast<const Element*>(record + layout.row_offset);
    const int64_t score = set.scores ? fields[GradientRecord::kScore] : kNoScore;
    add_gradient(set, slots[i], fields[GradientRecord::kCountedUses], score, dim,
                 [&](int64_t c) { return to_float(row[c]); });
  }
}

// The part of a gradient row that goes to one rank.
struct Columns {
  int64_t begin, count;

  Columns(const Shard& shard, int rank)
      : begin(shard.spread.columns_begin(rank, shard.dim)),
        count(shard.spread.columns_end(rank, shard.dim) - begin) {}
};

std::vector<int64_t> record_starts(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                                   const int64_t* counts) {
  return segment_starts(sets.size(), world, counts, [&](int rank, int64_t t) {
    return GradientRecord(*sets[t], Columns(*sets[t]->shard, rank).count, bfloat16[t]).bytes;
  });
}

}  // namespace

void remap(WorkingSet& set) {
  for (int32_t slot = 0; slot < set.size; ++slot) {
    const int64_t key = set.keys[slot];
    probe(set, key, hash(key)) = {key, slot, set.epoch};
  }
}

int64_t borrow(WorkingSet& set, const WorkingSet& parent) {
  int64_t last = -1;
  const int64_t ready = std::min(parent.routed, parent.located);
  if (ready == 0) return last;
  for (int64_t slot = set.routed; slot < set.size; ++slot) {
    const SlotEntry& entry = probe(parent, set.keys[slot], hash(set.keys[slot]));
    if (entry.epoch != parent.epoch || entry.slot >= ready) continue;
    set.rows[slot] = kElsewhere;
    set.addresses[slot] = parent.addresses[entry.slot];
    last = std::max<int64_t>(last, entry.slot);
  }
  return last;
}

void route_keys(const Sets& sets, int world, int64_t* counts, int32_t* order, int64_t* keys) {
  sort_by_rank(
      sets, world, counts, [](const WorkingSet& set) { return set.routed; },
      [&](int64_t t, int64_t slot, const auto& to) {
        const WorkingSet& set = *sets[t];
        if (set.rows[slot] == kUnknown)
          for_each_holder(set.shard->spread, set.keys[slot], true, to);
      },
      [&](int64_t at, const WorkingSet& set, int64_t slot) {
        order[at] = static_cast<int32_t>(slot);
        keys[at] = set.keys[slot];
      });
}

void route_gradients(const Sets& sets, const std::vector<bool>& keep_own, int world,
                     int64_t* counts, int32_t* order) {
  sort_by_rank(
      sets, world, counts, [](const WorkingSet&) { return 0; },
      [&](int64_t t, int64_t slot, const auto& to) {
        const WorkingSet& set = *sets[t];
        if (set.uses[slot] != 0)
          for_each_holder(set.shard->spread, set.keys[slot], keep_own[t], to);
      },
      [&](int64_t at, const WorkingSet&, int64_t slot) { order[at] = static_cast<int32_t>(slot); });
}

void list_gradients(const Sets& sets, int64_t* counts, int32_t* order) {
  for (const WorkingSet* set : sets) {
    const int32_t* begin = order;
    for (int32_t slot = 0; slot < set->size; ++slot) {
      if (set->uses[slot] != 0) *order++ = slot;
    }
    *counts++ = order - begin;
  }
}

std::vector<int64_t> locate(const Sets& sets, int threads) {
  return unlocated_ranges(sets).sum<int64_t>(sets.size(), threads, [&](Range r) {
    const WorkingSet set = *sets[r.job];
    const Shard& shard = *set.shard;
    int64_t owned[kGrain], count = 0, absent = 0;
    for (int64_t slot = r.begin; slot < r.end; ++slot) {
      owned[count] = slot;
      count += set.rows[slot] != kElsewhere && shard.spread.owns_row(set.keys[slot]);
    }
    find_each(
        shard.index, 0, count, [&](int64_t i) { return set.keys[owned[i]]; },
        [&](int64_t i, int64_t row) {
          set.rows[owned[i]] = row;
          if (row != kAbsent) set.addresses[owned[i]] = shard.weights.at<void>(row);
          absent += row == kAbsent;
        });
    return absent;
  });
}

void initialise(const Sets& sets, bool evaluating, float* buffer, int threads) {
  for (const WorkingSet* set : sets) {
    for (int64_t slot = set->located; slot < set->size; ++slot) {
      if (set->rows[slot] != kAbsent) continue;
      set->addresses[slot] = buffer;
      buffer += set->shard->row_words();
    }
  }
  unlocated_ranges(sets).run(threads, [&](Range r) {
    const WorkingSet& set = *sets[r.job];
    const bool zeros = evaluating && set.shard->zeros_if_missing;
    run_on_rows(*set.shard, [&](int64_t, auto element) {
      for (int64_t slot = r.begin; slot < r.end; ++slot) {
        if (set.rows[slot] != kAbsent) continue;
        auto* row = static_cast<decltype(element)*>(const_cast<void*>(set.addresses[slot]));
        initialise_row(*set.shard, set.keys[slot], row, zeros);
      }
    });
  });
}

void serve(const std::vector<Shard*>& shards, bool evaluating, int world, const int64_t* counts,
           const int64_t* keys, float* rows, int threads) {
  const int64_t tables = shards.size();
  const auto key_starts = segment_starts(tables, world, counts, [](int, int64_t) { return 1; });
  const auto row_starts =
      segment_starts(tables, world, counts, [&](int, int64_t t) { return shards[t]->row_words(); });
  segment_ranges(world * tables, counts).run(threads, [&](Range r) {
    const Shard& shard = *shards[r.job % tables];
    const int64_t* asked = keys + key_starts[r.job] + r.begin;
    const int64_t n = r.end - r.begin;
    const void* stored[kGrain];
    find_each(
        shard.index, 0, n, [&](int64_t i) { return asked[i]; },
        [&](int64_t i, int64_t row) {
          stored[i] = row == kAbsent ? nullptr : shard.weights.at<void>(row);
        });
    run_on_rows(shard, [&](int64_t dim, auto element) {
      using Element = decltype(element);
      for (int64_t i = 0; i < n; ++i) {
        const void* ahead = stored[std::min(i + kAhead, n - 1)];
        if (ahead != nullptr) prefetch(ahead, dim * sizeof(Element));
        auto* out = reinterpret_cast<Element*>(rows + row_starts[r.job] +
                                               (r.begin + i) * shard.row_words());
        if (stored[i] != nullptr) {
          copy_row(out, static_cast<const Element*>(stored[i]), dim);
        } else {
          initialise_row(shard, asked[i], out, evaluating && shard.zeros_if_missing);
        }
      }
    });
  });
}

void point(const Sets& sets, int world, const int64_t* starts, const int64_t* counts,
           const int32_t* order, const float* rows) {
  for (size_t segment = 0; segment < world * sets.size(); ++segment) {
    const WorkingSet& set = *sets[segment % sets.size()];
    const int64_t words = set.shard->row_words();
    for (int64_t i = 0; i < counts[segment]; ++i) {
      set.addresses[*order++] = rows + starts[segment] + i * words;
    }
  }
}

void pack(const Sets& sets, const std::vector<bool>& bfloat16, int world, const int64_t* starts,
          const int64_t* counts, const int32_t* order, char* message, int threads) {
  const int64_t tables = sets.size();
  const auto offsets = record_starts(sets, bfloat16, world, counts);
  segment_ranges(world * tables, counts).run(threads, [&](Range r) {
    const int64_t t = r.job % tables;
    const WorkingSet set = *sets[t];
    const int32_t* slots = order + starts[r.job];
    const bool narrow = bfloat16[t];
    const Columns columns(*set.shard, static_cast<int>(r.job / tables));
    const GradientRecord layout(set, columns.count, narrow);
    const auto sum_of = [&](int64_t i) {
      return set.sums + slots[i] * set.shard->dim + columns.begin;
    };
    run_at_width(columns.count, [&](int64_t dim) {
      for (int64_t i = r.begin; i < r.end; ++i) {
        prefetch(sum_of(std::min(i + kAhead, r.end - 1)), dim * 4);
        char* record = message + offsets[r.job] + i * layout.bytes;
        auto* fields = reinterpret_cast<int64_t*>(record);
        fields[GradientRecord::kKey] = set.keys[slots[i]];
        fields[GradientRecord::kCountedUses] = set.uses[slots[i]] - 1;
        if (set.scores) fields[GradientRecord::kScore] = set.scores[slots[i]];
        char* row = record + layout.row_offset;
        const float* sum = sum_of(i);
        if (narrow) {
          copy_row(reinterpret_cast<BFloat16*>(row), sum, dim);
        } else {
          copy_row(reinterpret_cast<float*>(row), sum, dim);
        }
      }
    });
  });
  // Afterwards, since a slot may be in several segments.
  for (int64_t segment = 0; segment < world * tables; ++segment) {
    int64_t* uses = sets[segment % tables]->uses;
    for (int64_t i = 0; i < counts[segment]; ++i) uses[order[starts[segment] + i]] = 0;
  }
}

void merge(const Sets& sets, const std::vector<bool>& bfloat16, int world, const int64_t* counts,
           const char* message, int threads) {
  const int64_t tables = sets.size();
  const auto offsets = record_starts(sets, bfloat16, world, counts);
  const auto starts = segment_starts(tables, world, counts, [](int, int64_t) { return 1; });
  std::vector<int32_t> slots(starts.back());
  for_each_task(tables, threads_for(slots.size(), threads), [&](int64_t t) {
    const int64_t record_bytes = GradientRecord(*sets[t], sets[t]->shard->dim, bfloat16[t]).bytes;
    for (int64_t segment = t; segment < world * tables; segment += tables) {
      const char* records = message + offsets[segment];
      assign_each(
          *sets[t], counts[segment],
          [&](int64_t i) {
            return reinterpret_cast<const int64_t*>(records +
                                                    i * record_bytes)[GradientRecord::kKey];
          },
          [&](int64_t i, int32_t slot) { slots[starts[segment] + i] = slot; });
    }
  });
  // One rank sends a key once, so its records can be added in parallel.
  for (int64_t first = 0; first < world * tables; first += tables) {
    segment_ranges(tables, counts + first).run(threads, [&](Range r) {
      const int32_t* targets = slots.data() + starts[first + r.job];
      const char* records = message + offsets[first + r.job];
      run_vectorised([&] {
        if (bfloat16[r.job]) {
          add_records<BFloat16>(*sets[r.job], targets, records, r);
        } else {
          add_records<float>(*sets[r.job], targets, records, r);
        }
      });
    });
  }
}

}  // namespace dynemb::cpu
