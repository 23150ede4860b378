// The backward of a lookup: lists what each id adds to its slot, sorts that list by slot, and hands
// it to `segmented_sum`.
#include <unordered_map>

#include "cuda/kernels.h"
#include "cuda/primitives.h"
#include "cuda/rows.h"
#include "cuda/segmented_sum.h"
#include "cuda/slots.h"

namespace dynemb::cuda {
namespace {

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
  const float* grad = job.grad + bag * f.output_stride(job.dim);
  for (int64_t i = begin + team.lane; i < end; i += team.size) {
    terms[job.first + i] = {grad,
                            winners,
                            f.scores ? f.scores[i] : kNoScore,
                            f.weights ? f.weights[i] : share,
                            static_cast<int32_t>(i),
                            f.counted};
  }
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

}  // namespace

void accumulate(const Features& features, const std::vector<const float*>& grads,
                const Sets& targets, const Context& on) {
  std::vector<Target> groups = group_by_target(features, grads, targets);
  for (Target& group : groups) {
    for (Feature& f : group.features) {
      if (f.set != group.set) move_slots(f, *group.set, on);
    }
  }
  segmented_sum(first_levels(groups, on), on);
}

}  // namespace dynemb::cuda
