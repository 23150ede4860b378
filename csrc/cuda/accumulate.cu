// The backward of a lookup: a segmented sum without atomics, so every run gives the same bits.
//
// Ids are sorted by slot and the list is cut into spans. A team takes one span, and adds up each
// slot's ids within it. If the slot began in that span, the sum goes into the slot. If not, it goes
// into a list that is `kSpan` times shorter, which the next launch treats alike. So a hot key is
// split over many teams, and every team adds `kSpan` rows, however the ids are distributed.
#include <unordered_map>

#include "cuda/kernels.h"
#include "cuda/primitives.h"
#include "cuda/rows.h"
#include "cuda/slots.h"

namespace dynemb::cuda {
namespace {

constexpr int64_t kSpan = 32;

// What one id, or one partial sum, adds to its slot.
struct Term {
  const float* row;
  const int32_t* winners;  // if not null, only the columns in which `position` won count
  int64_t score;
  float weight;
  int32_t position, counted_uses;
};

// The features whose gradients go into one set.
struct Target {
  WorkingSet* set;
  std::vector<Feature> features;
  std::vector<const float*> grads;
  int64_t num_ids = 0;
};

std::vector<Target> group_by_target(const Features& features,
                                    const std::vector<const float*>& grads, const Sets& targets) {
  std::vector<Target> groups;
  std::unordered_map<const WorkingSet*, size_t> known;
  for (size_t i = 0; i < features.size(); ++i) {
    if (grads[i] == nullptr) continue;
    const auto [entry, added] = known.try_emplace(targets[i], groups.size());
    if (added) groups.push_back({targets[i], {}, {}});
    Target& group = groups[entry->second];
    group.features.push_back(features[i]);
    group.grads.push_back(grads[i]);
    group.num_ids += features[i].num_ids;
  }
  return groups;
}

// Gives a feature whose set was freed since the forward slots in `target`. To learn how many are
// new would mean to wait, so the set grows by the most that there can be, and the rest stay vacant.
void move_slots(Feature& f, WorkingSet& target, const Context& on) {
  const int64_t n = f.num_ids, most = smaller(n, f.last_slot + 1);
  const int32_t* old_slots = f.slots;
  const int64_t* old_keys = f.set->keys;
  int32_t* slots = f.slots = on.allocate<int32_t>(n);
  int64_t* keys = on.allocate<int64_t>(n);
  Count* added = on.zeros<Count>(1);
  for_each(n, on, [=] __device__(int64_t i) {
    slots[i] = old_slots[i];
    if (slots[i] != kPadding) keys[i] = old_keys[slots[i]];
  });
  const Sets sets{&target};
  SlotGuard guard(sets, on);
  assign_slots({{target, 0, n, added}}, keys, slots, on);
  for_each(most, on, [=] __device__(int64_t i) {
    if (i < static_cast<int64_t>(*added)) return;
    target.keys[target.size + i] = 0;
    target.rows[target.size + i] = kVacant;
    target.uses[target.size + i] = 0;
  });
  guard.keep();
  target.size += most;
}

// A slot's label is `base + slot`, and `none` marks padding. So sets keep their order in the sort.
struct Labels {
  uint32_t base, none;
};

struct Listing {
  Feature f;
  const float* grad;
  int64_t dim, first;
  Labels labels;
};

// A plain id is a bag of one.
__device__ void list_terms(const Listing& job, int64_t bag, Term* terms, Team team) {
  const Feature& f = job.f;
  const bool plain = f.pooling == Pooling::kNone;
  const int64_t begin = plain ? bag : f.bounds[bag], end = plain ? bag + 1 : f.bounds[bag + 1];
  float share = 1.0f;
  if (f.pooling == Pooling::kMean) {
    int size = 0;
    for (int64_t i = begin + team.lane; i < end; i += team.size) size += f.slots[i] != kPadding;
    share = 1.0f / static_cast<float>(team.sum(size));
  }
  const int32_t* winners = f.pooling == Pooling::kMax ? f.winners + bag * job.dim : nullptr;
  for (int64_t i = begin + team.lane; i < end; i += team.size) {
    terms[job.first + i] = {job.grad + bag * job.dim,          winners,
                            f.scores ? f.scores[i] : kNoScore, f.weights ? f.weights[i] : share,
                            static_cast<int32_t>(i),           f.counted};
  }
}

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

// Adds up to kAtOnce terms. Each loop starts all its loads before the next one uses any.
__device__ __forceinline__ void add_terms(const Level& level, int begin, int end,
                                          Columns<4> columns, Chunk<float, 4>& sum) {
  const Term* terms[kAtOnce];
  const float* rows[kAtOnce];
  Packed<float, 4> values[kAtOnce];
#pragma unroll
  for (int r = 0; r < kAtOnce; ++r) terms[r] = &level.term(begin + r < end ? begin + r : begin);
#pragma unroll
  for (int r = 0; r < kAtOnce; ++r) rows[r] = begin + r < end ? terms[r]->row : nullptr;
#pragma unroll
  for (int r = 0; r < kAtOnce; ++r) values[r] = columns.fetch(rows[r]);
#pragma unroll
  for (int r = 0; r < kAtOnce; ++r) {
    if (rows[r] == nullptr) return;
    const Term& term = *terms[r];
    const auto winners = columns.fetch(term.winners);
    sum = columns.make([&](int k) {
      const bool counts = term.winners == nullptr || winners[k] == term.position;
      return sum.at[k] + (counts ? term.weight * values[r][k] : 0.0f);
    });
  }
}

// The terms from `begin` to `end - 1`, which are all that one span has of their slot.
struct Run {
  const Level& level;
  int begin, end;

  __device__ uint32_t label() const { return level.sorted[begin]; }
  __device__ bool is_padding() const { return label() == level.labels.none; }
  __device__ bool opens_slot() const { return begin == 0 || level.sorted[begin - 1] != label(); }
  __device__ int64_t slot() const { return label() - level.labels.base; }
  __device__ int64_t span() const { return begin / kSpan; }

  // Where their sum goes.
  __device__ float* row() const {
    return opens_slot() ? level.set.sums + slot() * level.dim
                        : level.next_rows + span() * level.dim;
  }
};

__device__ __forceinline__ void add_rows(const Run& run, Team team) {
  const bool touched = run.opens_slot() && run.level.set.uses[run.slot()] != 0;
  float* row = run.row();
  for_columns<float>(run.level.dim, team, [&](Columns<4> columns) {
    auto sum = columns.load(touched ? row : nullptr);  // an untouched slot holds garbage
    for (int i = run.begin; i < run.end; i += kAtOnce)
      add_terms(run.level, i, run.end, columns, sum);
    columns.put(row, sum);
  });
}

__device__ void add_uses(const Run& run) {
  const Level& level = run.level;
  Term total{run.row(), nullptr, kNoScore, 1.0f, 0, 0};
  for (int i = run.begin; i < run.end; ++i) {
    total.counted_uses += level.term(i).counted_uses;
    total.score = larger(total.score, level.term(i).score);
  }
  if (run.opens_slot()) {
    note_uses(level.set, run.slot(), level.set.uses[run.slot()], total.counted_uses, total.score);
  } else {
    level.next_terms[run.span()] = total;
  }
}

__device__ void add_span(const Level& level, int64_t span, Team team) {
  const auto ends_span = [&](int i) { return i % kSpan == 0 || i == level.size; };
  const int first = span * kSpan;
  Run run{level, first, first};
  if (level.next_sorted && team.lane == 0) {
    level.next_sorted[span] = run.opens_slot() ? level.labels.none : run.label();
  }
  do {
    run.begin = run.end++;
    while (!ends_span(run.end) && level.sorted[run.end] == run.label()) ++run.end;
    if (run.is_padding()) continue;
    add_rows(run, team);
    team.sync();  // all have read `uses`
    if (team.lane == 0) add_uses(run);
  } while (!ends_span(run.end));
}

// Sorts all sets' terms, with one launch of each kind.
std::vector<Level> first_levels(const std::vector<Target>& targets, const Context& on) {
  Batch<Listing> ids(on), bags(on);
  std::vector<Level> levels;
  int64_t n = 0, next_label = 0;
  for (const Target& target : targets) {
    const int64_t dim = target.set->shard->dim, none = next_label + target.set->size;
    const Labels labels{static_cast<uint32_t>(next_label), static_cast<uint32_t>(none)};
    levels.push_back({*target.set, dim, target.num_ids, labels, nullptr, nullptr, nullptr});
    for (size_t i = 0; i < target.features.size(); ++i) {
      const Feature& f = target.features[i];
      const Listing job{f, target.grads[i], dim, n, labels};
      const int64_t count = f.pooling == Pooling::kNone ? f.num_ids : f.num_bags;
      ids.add(job, f.num_ids);
      bags.add(job, count, team_for(f.num_ids / larger(count, 1)));
      n += f.num_ids;
    }
    next_label = none + 1;
  }
  if (n == 0) return {};
  uint32_t *labels = on.allocate<uint32_t>(n), *positions = on.allocate<uint32_t>(n);
  uint32_t* order = on.allocate<uint32_t>(n);
  Term* terms = on.allocate<Term>(n);
  ids.run([=] __device__(const Listing& job, int64_t i, Team) {
    const int32_t slot = job.f.slots[i];
    labels[job.first + i] = slot == kPadding ? job.labels.none : job.labels.base + slot;
    positions[job.first + i] = static_cast<uint32_t>(job.first + i);
  });
  bags.run([=] __device__(const Listing& job, int64_t bag, Team team) {
    list_terms(job, bag, terms, team);
  });
  const uint32_t* sorted = sort_by_key(labels, positions, order, n, next_label - 1, on);
  for (Level& level : levels) {
    level.sorted = sorted, level.order = order, level.terms = terms;
    sorted += level.size, order += level.size;
  }
  return levels;
}

// Gives the levels room for their partial sums, and returns the levels that add those.
std::vector<Level> next_levels(std::vector<Level>& levels, const Context& on) {
  const auto spans_of = [](const Level& l) {
    return l.size > kSpan ? divide_up(l.size, kSpan) : 0;
  };
  const auto floats_of = [&](const Level& l) { return divide_up(spans_of(l) * l.dim, 4) * 4; };
  int64_t spans = 0, floats = 0;
  for (const Level& level : levels) spans += spans_of(level), floats += floats_of(level);
  uint32_t* sorted = on.allocate<uint32_t>(spans);
  Term* terms = on.allocate<Term>(spans);
  float* rows = on.allocate<float>(floats);
  std::vector<Level> next;
  for (Level& level : levels) {
    if (spans_of(level) == 0) continue;
    level.next_sorted = sorted, level.next_terms = terms, level.next_rows = rows;
    next.push_back({level.set, level.dim, spans_of(level), level.labels, sorted, nullptr, terms});
    sorted += spans_of(level), terms += spans_of(level), rows += floats_of(level);
  }
  return next;
}

}  // namespace

void accumulate(const Features& features, const std::vector<const float*>& grads,
                const Sets& targets, const Context& on) {
  std::vector<Target> groups = group_by_target(features, grads, targets);
  for (Target& group : groups) {
    for (Feature& f : group.features) {
      if (f.set != group.set) move_slots(f, *group.set, on);
    }
  }
  // All memory is taken before the first sum, so running out of it adds nothing.
  std::vector<Batch<Level>> batches;
  for (std::vector<Level> levels = first_levels(groups, on); !levels.empty();) {
    std::vector<Level> next = next_levels(levels, on);
    Batch<Level>& batch = batches.emplace_back(on);
    for (const Level& level : levels) {
      batch.add(level, divide_up(level.size, kSpan), team_for_rows(level.dim));
    }
    batch.prepare();
    levels = std::move(next);
  }
  for (Batch<Level>& batch : batches) {
    batch.run(
        [] __device__(const Level& level, int64_t i, Team team) { add_span(level, i, team); });
  }
}

}  // namespace dynemb::cuda
